"""Configs as YAML: presets, users' files, a run's config.yaml, and the commented template."""

from pathlib import Path

import yaml

from minigpt import storage
from minigpt.config.limits import MAX_CONFIG_BYTES
from minigpt.config.schema import (
    FIELDS,
    SECTIONS,
    USER_KEYS,
    Config,
    Values,
    flatten_sections,
    format_value,
    nest_sections,
    overlay_values,
    parse_scalar,
    validate_config,
)
from minigpt.config.yaml_loader import load_yaml
from minigpt.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the presets inside the package. In a checkout they are beside src/.
_PRESET_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parents[1] / "configs"
)


def list_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_PRESET_DIRECTORY.glob("*.yaml"))}


def read_values(name: str | Path) -> Values:
    """The settings in a YAML file or a preset, on top of those of the preset that its `base` names."""
    inherited, own = read_layers(name)
    return overlay_values(inherited, own) if inherited else own


def read_layers(name: str | Path) -> tuple[Values, Values]:
    """The settings of the file's `base` preset, and the file's own."""
    path = Path(name) if Path(name).is_file() else list_presets().get(str(name))
    if path is None:
        raise UserError(
            f"{name} is neither a config file nor a preset. The presets: {', '.join(list_presets())}."
        )
    try:
        with path.open("rb") as file:
            content = load_yaml(file.read(MAX_CONFIG_BYTES + 1), str(path)) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a config: it should hold keys and values, as `minigpt init` prints.")
    base = content.pop("base", None)
    if base is not None and str(base) not in list_presets():
        names = ", ".join(list_presets())
        raise UserError(f"{path}: base must name a preset, not {format_value(base)}. The presets: {names}.")
    return read_values(list_presets()[base]) if base else {}, _parse_scalars(flatten_sections(content))


def _parse_scalars(values: Values) -> Values:
    return {
        key: _parse_scalars(value)
        if key == "derived" and isinstance(value, dict)
        else parse_scalar(key, value)
        for key, value in values.items()
    }


def write_config(path: Path, config: Config, *, resolved: bool) -> None:
    """Unless `resolved`, the unset settings that minigpt will choose are omitted."""
    is_complete = resolved or not (config.auto or config.train.init_from)
    values = (
        config.to_flat_dict()
        if is_complete
        else {"format_version": config.format_version} | config.get_given_values()
    )
    values.pop(USER_KEYS, None)
    storage.write_text(path, yaml.safe_dump(nest_sections(values), sort_keys=False, allow_unicode=True))


def init(preset: str | Path = "auto") -> str:
    """A config to edit: the preset's settings, and every other one commented out at its default."""
    config = validate_config(read_values(preset))
    given_values = config.get_given_values()
    lines = ["# minigpt run -c THIS_FILE. A key that is commented out shows its default."]
    for name, content in config.model_dump(exclude={"derived", "derived_minutes", "known"}).items():
        indent = "  " if name in SECTIONS else ""
        if indent:
            lines += ["", f"{name}:"]
        for key, value in flatten_sections({name: content}).items():
            setting = yaml.safe_dump({key.split(".")[-1]: value}, allow_unicode=True, width=1000)
            lines.append(f"{indent}## {' '.join(str(FIELDS[key].description).split())}")
            lines += [f"{indent}{'' if key in given_values else '# '}{line}" for line in setting.splitlines()]
    return "\n".join(lines)

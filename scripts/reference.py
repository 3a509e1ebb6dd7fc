"""Write docs/config.md and docs/cli.md from the code. A test fails when they are out of date."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo
from typer.main import get_command

from minigpt.cli import app
from minigpt.config import Config, limits
from minigpt.config.schema import FIELDS, SECTIONS

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "<!-- Written by scripts/reference.py. -->"


def format_row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def format_maximum(field: FieldInfo) -> str:
    schema = TypeAdapter(Annotated[field.annotation, None, *field.metadata]).json_schema()
    for member in schema.get("anyOf", [schema]):
        if "exclusiveMaximum" in member:
            return f"below {member['exclusiveMaximum']:g}"
        if maximum := member.get("maximum", member.get("maxItems")):
            return f"{maximum:.0e}".replace("+", "") if maximum in (1e12, 1e15, 1e30) else f"{int(maximum):,}"
    return ""


def render_config_page() -> str:
    lines = [NOTE, "# Config reference", ""]
    lines += [
        "Set a key in a YAML file, or with `-s KEY=VALUE`. `base: PRESET` in a file starts from a preset.",
        "With `auto: true`, as in the default preset, many defaults are replaced by [its choices](auto.md).",
        "A setting of yours that has no effect in the config gets a warning.",
        "",
        "- A key's type decides how its value is read. Numbers are decimal (`0100` is 100, `1e-3` is 0.001),",
        "  and a string stays as written (`no`, `1.10`, `2024-01-01`).",
        "- `-s` replaces a file's value. Two different values for a key in one file or command are an error.",
        '- For a list, `-s KEY=a -s KEY=b`, `-s KEY=a,b` and `-s "KEY=[a, b]"` are equal. A comma is',
        "  literal in a URL, in a `[character class]`, and in a value that matches an existing path in the",
        "  working directory or under `TEXT`. Elsewhere, quote the item: `-s \"KEY=['a,b']\"`.",
        f"- With aliases expanded, a file can have {limits.MAX_CONFIG_BYTES // 10**6} MB, "
        f"{limits.MAX_CONFIG_VALUES:,} values and {limits.MAX_CONFIG_DEPTH} levels of nesting.",
        f"- A step (`train.batch_size` x `model.block_size`) can have {limits.MAX_TOKENS_PER_STEP:,} tokens.",
    ]
    defaults = Config().to_flat_dict()
    for section in ("", *SECTIONS):
        lines += ["", f"## {section or 'top level'}", ""]
        lines += [format_row("key", "default", "maximum", "meaning"), format_row(*["---"] * 4)]
        for key, field in FIELDS.items():
            if key.rpartition(".")[0] == section:
                default = f"`{json.dumps(defaults[key])}`"
                lines.append(format_row(f"`{key}`", default, format_maximum(field), str(field.description)))
    return "\n".join(lines) + "\n"


def format_parameter(parameter: Any) -> str:
    names = parameter.opts if parameter.param_type_name == "option" else [parameter.name.upper()]
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    shown = "" if default is None or default is False else str(default)
    return format_row(", ".join(f"`{name}`" for name in names), shown, parameter.help or "")


def render_cli_page() -> str:
    lines = [NOTE, "# Command reference", ""]
    lines += [
        "Results go to stdout and progress to stderr. A mistake in the input exits with 2. `MODEL` is a run",
        "directory, a model directory or a Hugging Face id. Commands with the same options share a table.",
        "",
        f"Limits: `--devices` {limits.MAX_DEVICES}, `--gpus` {limits.MAX_PLANNED_GPUS:,}, `--minutes` one "
        f"year, and `--mfu` from {limits.MIN_MFU} to 1.",
        "[Settings](config.md) and [sampling](sampling.md#limits) have their own.",
    ]
    tables: dict[tuple[str, ...], list[Any]] = {}
    for command in get_command(app).commands.values():
        tables.setdefault(tuple(map(format_parameter, command.params)), []).append(command)
    for rows, commands in tables.items():
        lines += ["", f"## {', '.join(command.name for command in commands)}", ""]
        lines += [f"- `minigpt {command.name}`: {' '.join(command.help.split())}" for command in commands]
        lines += ["", format_row("argument", "default", "meaning"), format_row(*["---"] * 3), *rows]
    return "\n".join(lines) + "\n"


PAGES = {"config.md": render_config_page, "cli.md": render_cli_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8", newline="\n")

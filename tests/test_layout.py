import ast
import re
from collections import Counter
from pathlib import Path

import minigpt
from minigpt.cli import app

# A part may import those of a lower layer, and itself.
LAYERS = [
    {"urls"},
    {"errors", "results", "schemas", "resources"},
    {"console", "lfs", "source_names", "storage"},
    {"config", "hub", "device"},
    {"tokenizer", "run_directory"},
    {"data", "model"},
    {"sample", "export"},
    {"evaluate"},
    {"train"},
    {"report", "serve"},
    {"job"},
    {"pipeline", "sweeps"},
    {"cli"},
    {"__init__", "__main__"},
]
LAYER_INDEX = {part: height for height, layer in enumerate(LAYERS) for part in layer}
PACKAGE = Path(minigpt.__file__).parent
TORCH_HOOKS = {"forward", "backward", "step"}


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_imports_point_one_way_and_text_needs_no_torch():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for package, other, *_ in ([*name, part] for name in list_imports(path)):
            assert package != "minigpt" or other == part or LAYER_INDEX[other] < LAYER_INDEX[part], (
                f"{path}: {other}"
            )
            assert package != "torch" or part not in ("config", "tokenizer", "data"), path


def test_no_directory_has_over_16_modules():
    directory, module_count = Counter(path.parent for path in PACKAGE.rglob("*.py")).most_common(1)[0]
    assert module_count <= 16, directory


def test_source_parses_as_python_3_12():
    for path in PACKAGE.rglob("*.py"):
        assert ast.parse(path.read_bytes(), path, feature_version=(3, 12)).body


def test_private_torch_operators_are_only_in_the_cpu_backend():
    pattern = re.compile(r"\btorch\.(ops|_C)\b|from torch import .*\b(ops|_C)\b")
    directories = {path.parent for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text("utf-8"))}
    assert directories == {PACKAGE / "model" / "ops" / "cpu"}


def test_under_a_tenth_of_function_names_are_one_word():
    commands = {command.callback.__name__ for command in app.registered_commands}
    names = [
        node.name
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef)
        and not node.name.startswith("__")
        and node.name not in TORCH_HOOKS
        and not (path.parent.name == "cli" and node.name in commands)
        and not any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list)
    ]
    one_word_names = [name for name in names if "_" not in name.strip("_")]
    assert len(one_word_names) < len(names) / 10, sorted(one_word_names)

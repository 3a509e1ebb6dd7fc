import shutil

import pytest

import minigpt
from minigpt.errors import UserError
from minigpt.export import export_model
from tests.small_models import build_random_model, save_small_model


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_minigpt_directories_are_refused_with_a_working_remedy(tmp_path, prose, small):
    run = minigpt.fit(prose, **small()).folder
    other, untrained_run = shutil.copytree(run, tmp_path / "other"), tmp_path / "untrained"
    shutil.copytree(run, untrained_run, ignore=shutil.ignore_patterns("model", "checkpoints"))
    (tmp_path / "link").symlink_to(run)
    directories = [
        *(parent / name for parent in (run, other, untrained_run) for name in ("", "model", "checkpoints")),
        run / "data",
        tmp_path / "link",
        shutil.copytree(run / "data", tmp_path / "shared"),
        save_small_model(tmp_path / "parent" / "model", build_random_model()),
        tmp_path / "parent",
    ]
    files = [run / "config.json", untrained_run / "model"]
    for export_format, path in [*(("hf", path) for path in directories), *(("gguf", path) for path in files)]:
        expected = read_tree(tmp_path)
        with pytest.raises(UserError, match=r"minigpt .*directory") as error:
            export_model(run, to=export_format, out=path)
        assert read_tree(tmp_path) == expected
        assert export_model(run, to=export_format, out=str(error.value).rpartition("-o ")[2]).bytes
    assert export_model(run, to="hf", out=run / "hf").bytes

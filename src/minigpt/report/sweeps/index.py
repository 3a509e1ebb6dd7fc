"""sweep.json: the groups and seeds of a sweep. Progress is not stored here, but in each run directory."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from minigpt import storage
from minigpt.config.merge import CONFIG_FILE
from minigpt.errors import UserError

INDEX_FILE = "sweep.json"
FORMAT_VERSION = 1


class Group(BaseModel):
    """One point of the grid. Its runs differ only in their seed."""

    name: str = Field(pattern=r"^\w[\w.,=+-]*$")  # of its subdirectory
    settings: dict[str, Any]  # the varied keys
    config: dict[str, Any]  # resolved, with dotted keys
    data_fingerprint: str

    def get_run_path(self, sweep_directory: Path, seed: int) -> Path:
        return sweep_directory / self.name / f"seed-{seed}"

    def list_run_paths(self, sweep_directory: Path) -> list[Path]:
        """The run directories that exist, of any seed."""
        paths = (sweep_directory / self.name).glob("seed-*")
        return sorted(path for path in paths if path.name.removeprefix("seed-").isdigit())


class SweepIndex(BaseModel):
    seeds: list[int] = Field(min_length=1)
    equal_time: bool
    groups: list[Group] = Field(min_length=1)
    earlier_groups: list[Group] = []  # of earlier commands, and not in the current grid

    @property
    def all_groups(self) -> list[Group]:
        return [*self.groups, *self.earlier_groups]

    def write_file(self, sweep_directory: Path) -> None:
        storage.write_json(sweep_directory / INDEX_FILE, self.model_dump(), version=FORMAT_VERSION)


def is_sweep_directory(path: Path) -> bool:
    return (path / INDEX_FILE).is_file() and not (path / CONFIG_FILE).exists()


def read_index(sweep_directory: Path) -> SweepIndex:
    path = sweep_directory / INDEX_FILE
    try:
        return SweepIndex.model_validate(storage.read_json(path, version=FORMAT_VERSION))
    except ValidationError as error:
        problem = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
        raise UserError(f"{path} is damaged ({problem}). Restore it, or use another directory.") from error

"""Files of a model in a local directory or on the Hugging Face Hub."""

__lazy_modules__ = ["huggingface_hub"]

import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from minigpt.errors import UserError
from minigpt.lfs import reject_lfs_pointer_file

_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class MissingFile(UserError):
    """The model exists, but has no such file."""


def find_cached_file(name: str, filename: str) -> Path | None:
    """The file's path, if it is in a local directory or in the Hub's cache."""
    if Path(name).is_dir():
        path = Path(name, filename)
        return path if path.is_file() else None
    if not _MODEL_ID.fullmatch(name):
        return None

    try:
        cached_path = huggingface_hub.try_to_load_from_cache(name, filename)
    except ValueError:  # not a valid model id
        return None
    return Path(cached_path) if isinstance(cached_path, str) else None


def fetch_file(name: str, filename: str) -> Path:
    """A file of the directory or model id `name`. Downloads go to the Hub's cache."""
    if path := find_cached_file(name, filename):
        reject_lfs_pointer_file(str(path), path)
        return path
    if Path(name).is_dir():
        raise MissingFile(f"The directory {name} has no {filename}. Name a directory that has one.")
    # runs/typo is a well-formed id too, but if runs/ exists, it is a mistyped path.
    if not _MODEL_ID.fullmatch(name) or Path(name.split("/")[0]).exists():
        raise UserError(
            f"There is no directory {name}. Give a directory, or an id such as openai-community/gpt2."
        )

    try:
        return Path(huggingface_hub.hf_hub_download(name, filename))
    except errors.RemoteEntryNotFoundError as error:
        raise MissingFile(f"The Hugging Face model {name} has no {filename}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{name} is neither a directory nor a Hugging Face model that you can read. "
            "Check the spelling; for a private or gated model, run: hf auth login"
        ) from error
    except Exception as error:  # the Hub's client propagates its HTTP library's exceptions
        raise UserError(
            f"There is no directory {name}, and its {filename} could not be downloaded from Hugging Face "
            f"({type(error).__name__}). Check the name and the connection, or give a local directory."
        ) from error

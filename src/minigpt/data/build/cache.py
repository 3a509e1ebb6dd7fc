"""`prepare`: reuse a data directory if its recipe is unchanged, and otherwise rebuild it."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from minigpt.config import DataConfig, TokenizerConfig
from minigpt.console import log_info
from minigpt.data.build.directory import (
    install_build,
    install_variant,
    is_half_installed,
    is_marked_shared,
    list_variants,
    lock_directory,
    start_build,
)
from minigpt.data.build.history import SplitHistory, read_split_records
from minigpt.data.build.stages import DatasetBuilder
from minigpt.data.dataset import Dataset
from minigpt.data.ingest.inputs import Inputs
from minigpt.data.ingest.sources import MissingSourceError
from minigpt.data.manifest import MANIFEST, Manifest, Recipe, get_data_settings, get_recipe_settings
from minigpt.errors import UserError
from minigpt.tokenizer import Tokenizer, load_gpt2, load_pretrained
from minigpt.urls import redact_urls


class DataMismatchError(UserError):
    """The text or the settings no longer give the data that a run was trained on."""


def prepare_dataset(
    data: DataConfig,
    tokenizer: TokenizerConfig,
    directory: Path,
    *,
    texts: Iterable[str] | None = None,
    ignore: Sequence[Path] = (),
    yes: bool = False,
    choose_vocab_size: Callable[[int], int] | None = None,
    expected_fingerprint: str | None = None,
    shared: bool = False,
    parent: Dataset | None = None,
) -> Dataset:
    """Tokenize `data.sources` and `texts` into shards in `directory`. With neither, open its data.

    `ignore` lists directories that are never read as input, and `yes` confirms large downloads.
    `choose_vocab_size` replaces `tokenizer.vocab_size` by a function of the training text's size in bytes.
    `expected_fingerprint` is that of the data that a run was trained on: any other result raises, and is not
    saved. If `directory` is `shared` between runs, its data is never replaced: other data is written to a
    subdirectory. `parent` is the data of the model that training starts from; its documents keep their split.
    """
    directory = Path(directory)
    choose_vocab_size = choose_vocab_size or (lambda _: tokenizer.vocab_size)
    if is_half_installed(directory):
        with lock_directory(directory):
            pass
    if not data.sources and texts is None:
        return open_dataset(directory, expected_fingerprint)
    if old := find_prepared_dataset(
        data,
        tokenizer,
        directory,
        texts=texts,
        ignore=ignore,
        choose_vocab_size=choose_vocab_size,
        expected_fingerprint=expected_fingerprint,
        parent=parent,
    ):
        return _require_fingerprint(old, expected_fingerprint)

    inputs, pretrained, recipe = _build_recipe(
        data,
        tokenizer,
        [directory, *ignore],
        has_texts=texts is not None,
        parent_fingerprint=_get_parent_fingerprint(parent, list_datasets(directory), expected_fingerprint),
    )
    try:
        with lock_directory(directory):
            # Another process may have built it meanwhile.
            datasets = list_datasets(directory, expected_fingerprint)
            unchanged = (
                dataset
                for dataset in datasets
                if not _describe_changes(dataset.manifest, recipe, choose_vocab_size)
            )
            if texts is None and (old := next(unchanged, None)):
                return _require_fingerprint(old, expected_fingerprint)
            changes = _describe_changes(datasets[0].manifest, recipe, choose_vocab_size) if datasets else []
            workspace = start_build(directory)
            if changes:
                log_info(f"Preparing the data again: {'; '.join(changes)}.")
            if tokenizer.kind == "gpt2":
                pretrained = _load_gpt2_tokenizer(tokenizer, datasets)
            inputs.fetch_files(yes=yes)
            history = _read_history(data, datasets, parent, expected_fingerprint)
            manifest = DatasetBuilder(
                data, tokenizer, inputs, recipe, workspace, pretrained, choose_vocab_size, history
            ).build_dataset(texts)
            if expected_fingerprint and manifest.fingerprint != expected_fingerprint:
                raise _build_mismatch_error(directory, changes or ["the text or its settings changed"])
            # `texts` can only be compared after it is read. If it is unchanged, the existing files are kept.
            if old := next(
                (dataset for dataset in datasets if dataset.manifest.is_equivalent(manifest)), None
            ):
                return old
            manifest.save(workspace / MANIFEST)
            if (shared or is_marked_shared(directory)) and _try_open_dataset(directory):
                same_tokens = (
                    dataset.directory for dataset in datasets if dataset.fingerprint == manifest.fingerprint
                )
                variant = install_variant(directory, next(same_tokens, None))
                log_info(f"Other runs may use the data in {directory}, so the new data is in {variant}.")
                return Dataset.open(variant)
            datasets.clear()  # Windows cannot replace a file that is mapped
            install_build(directory)
            return Dataset.open(directory)
    except OSError as error:
        raise UserError(
            f"Could not prepare the data in {directory}: {error}. It requires a writable directory with "
            "space for about twice the text; free some space, or set data.dir."
        ) from error


def find_prepared_dataset(
    data: DataConfig,
    tokenizer: TokenizerConfig,
    directory: Path,
    *,
    texts: Iterable[str] | None = None,
    ignore: Sequence[Path] = (),
    choose_vocab_size: Callable[[int], int] | None = None,
    expected_fingerprint: str | None = None,
    parent: Dataset | None = None,
) -> Dataset | None:
    """The data in `directory`, if `prepare` would reuse it. No text is read and nothing is written.

    With `texts` there is none. Data whose text is gone counts only if it has `expected_fingerprint`.
    """
    if texts is not None or not (datasets := list_datasets(Path(directory), expected_fingerprint)):
        return None
    if not data.sources:
        return open_dataset(Path(directory), expected_fingerprint)
    choose_vocab_size = choose_vocab_size or (lambda _: tokenizer.vocab_size)
    try:
        # The tokenizer's source file may have been deleted.
        stored_tokenizer = datasets[0].tokenizer if datasets[0].fingerprint == expected_fingerprint else None
        inputs, _, recipe = _build_recipe(
            data,
            tokenizer,
            [Path(directory), *ignore],
            has_texts=False,
            parent_fingerprint=_get_parent_fingerprint(parent, datasets, expected_fingerprint),
            stored_tokenizer=stored_tokenizer,
        )
    except MissingSourceError:
        # A run can resume from its shards after the text has been moved or deleted.
        for old in datasets:
            recipe = old.manifest.recipe.model_copy(update={"settings": get_recipe_settings(data, tokenizer)})
            is_expected = old.fingerprint == expected_fingerprint and recipe.sources == data.sources
            if is_expected and not _describe_changes(old.manifest, recipe, choose_vocab_size):
                log_info(f"The text is no longer there; the data prepared from it is in {old.directory}.")
                return old
        return None
    for old in datasets:
        # A run resumes on its shards even if they hold files that are now skipped.
        if old.fingerprint == expected_fingerprint:
            recipe.files.update(inputs.finder.select_skipped_stamps(old.manifest.recipe.files))
    return next(
        (old for old in datasets if not _describe_changes(old.manifest, recipe, choose_vocab_size)), None
    )


def list_datasets(directory: Path, fingerprint: str | None = None) -> list[Dataset]:
    """The readable datasets in `directory` and its variants; only those with `fingerprint`, if any has it."""
    datasets = [
        dataset for path in (directory, *list_variants(directory)) if (dataset := _try_open_dataset(path))
    ]
    return [dataset for dataset in datasets if dataset.fingerprint == fingerprint] or datasets


def open_dataset(directory: Path, fingerprint: str | None) -> Dataset:
    """The dataset in `directory` that has `fingerprint`. Without one, the only dataset there."""
    datasets = list_datasets(directory, fingerprint) or [Dataset.open(directory)]
    if fingerprint is None and len({dataset.fingerprint for dataset in datasets}) > 1:
        raise UserError(
            f"{directory} holds {len(datasets)} datasets. Name the text and tokenizer settings of one, "
            f"or set data.dir to a subdirectory such as {datasets[-1].directory}."
        )
    return _require_fingerprint(datasets[0], fingerprint)


def _build_recipe(
    data: DataConfig,
    tokenizer: TokenizerConfig,
    ignore: Sequence[Path],
    *,
    has_texts: bool,
    parent_fingerprint: str | None,
    stored_tokenizer: Tokenizer | None = None,
) -> tuple[Inputs, Tokenizer | None, Recipe]:
    """The local files, the tokenizer if it is a file, and the recipe that they make with the settings."""
    inputs, settings = Inputs(data, ignore), get_recipe_settings(data, tokenizer)
    pretrained = (
        (stored_tokenizer or load_pretrained(tokenizer.path or "")) if tokenizer.kind == "file" else None
    )
    if pretrained:
        settings["tokenizer.path"] = pretrained.fingerprint
    recipe = Recipe(
        sources=data.sources,
        settings=settings,
        files=inputs.stamps,
        has_texts=has_texts,
        parent_fingerprint=parent_fingerprint,
    )
    return inputs, pretrained, recipe


def _get_parent_fingerprint(
    parent: Dataset | None, datasets: list[Dataset], expected_fingerprint: str | None
) -> str | None:
    """The data of a run that resumes stays valid, whatever has become of its parent."""
    for dataset in datasets:
        if dataset.fingerprint == expected_fingerprint:
            return dataset.manifest.recipe.parent_fingerprint
    return parent.fingerprint if parent else None


def _read_history(
    data: DataConfig, datasets: list[Dataset], parent: Dataset | None, expected_fingerprint: str | None
) -> SplitHistory:
    """The splits to inherit: those that the expected data inherited, the parent's, or the earlier data's."""
    old = datasets[0] if datasets else None
    try:
        if old and old.fingerprint == expected_fingerprint:
            records = read_split_records(old)[1:] if old.manifest.has_sources else []
            return SplitHistory(records, keeps_tails=not old.manifest.has_sources)
        if parent:
            return SplitHistory(read_split_records(parent))
        if (
            old
            and old.manifest.has_sources
            and get_data_settings(data).items() <= old.manifest.recipe.settings.items()
        ):
            return SplitHistory(read_split_records(old), is_binding=False)
    except UserError as error:
        log_info(f"The earlier split cannot be kept: {error}")
    return SplitHistory()


def _try_open_dataset(directory: Path) -> Dataset | None:
    try:
        return Dataset.open(directory)
    except UserError:
        return None


def _load_gpt2_tokenizer(config: TokenizerConfig, datasets: list[Dataset]) -> Tokenizer:
    """Prefer a copy in `datasets`, which needs no network."""
    copies = (dataset.tokenizer for dataset in datasets if dataset.manifest.tokenizer_kind == "gpt2")
    return next(copies, None) or load_gpt2(config.path)


def _describe_changes(old: Manifest, new: Recipe, choose_vocab_size: Callable[[int], int]) -> list[str]:
    """Describe each difference between the recipe of `old` and `new`."""
    old_recipe = old.recipe
    # A data setting that the stored recipe lacks had its default value.
    old_settings = get_data_settings(DataConfig()) | old_recipe.settings
    changes = [
        f"{key} changed from {old_settings[key]} to {value}"
        for key, value in new.settings.items()
        if old_settings.get(key, value) != value
    ]
    if old.vocab_size_asked not in (None, vocab_size := choose_vocab_size(old.text_bytes.train)):
        changes.append(f"tokenizer.vocab_size changed from {old.vocab_size_asked} to {vocab_size}")
    for path in sorted(old_recipe.files.keys() | new.files.keys()):
        if old_recipe.files.get(path) != new.files.get(path):
            change = (
                "is new" if path not in old_recipe.files else "changed" if path in new.files else "is gone"
            )
            changes.append(f"{path} {change}")
    if new.parent_fingerprint not in (None, old_recipe.parent_fingerprint):
        changes.append("train.init_from changed")
    if old_recipe.has_texts != new.has_texts:
        changes.append("the texts given from Python changed")
    changes = [redact_urls(change) for change in changes]
    return changes if len(changes) <= 5 else [*changes[:4], f"{len(changes) - 4:,} more changes"]


def _require_fingerprint(dataset: Dataset, expected_fingerprint: str | None) -> Dataset:
    if expected_fingerprint and dataset.fingerprint != expected_fingerprint:
        raise _build_mismatch_error(
            dataset.directory, ["it has been prepared again from other text or settings"]
        )
    return dataset


def _build_mismatch_error(directory: Path, changes: list[str]) -> DataMismatchError:
    return DataMismatchError(
        f"This run was trained on other data than {directory} would now hold: {'; '.join(changes)}. "
        "Undo that to resume the run. For a new run, name another directory with -o, or add --overwrite."
    )

"""The stages of `prepare`, ordered so that validation text never influences training."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import xxhash

from minigpt.config import DataConfig, TokenizerConfig
from minigpt.console import create_progress_bar
from minigpt.data.build.corpus import Corpus
from minigpt.data.build.history import SplitHistory, write_history
from minigpt.data.build.partition import Partitioner
from minigpt.data.build.source_log import SourceLog, TokenBlock, encode_corpus
from minigpt.data.build.split import get_val_fraction
from minigpt.data.build.spool import Spans, Spool, count_span_bytes
from minigpt.data.filters import dedup
from minigpt.data.filters.decontaminate import BenchmarkIndex, drop_contaminated
from minigpt.data.ingest.documents import clean_batches
from minigpt.data.ingest.inputs import Inputs
from minigpt.data.ingest.token_files import TokenFile, is_named_val, is_token_file, read_tokens
from minigpt.data.manifest import (
    DROPPED,
    LEAKS,
    SPLITS,
    TOKENIZER,
    Manifest,
    Provenance,
    Recipe,
    Split,
    SplitCounts,
)
from minigpt.data.mixture import assign_patterns
from minigpt.data.shards import ShardWriter
from minigpt.errors import UserError
from minigpt.tokenizer import Tokenizer, train_bpe, train_char, train_hf
from minigpt.tokenizer.bulk import DOCUMENT_SEPARATOR, to_code_points
from minigpt.tokenizer.training import get_sample_byte_count


@dataclass
class DatasetBuilder:
    """Builds one dataset. It writes all files except the manifest into `workspace`."""

    data: DataConfig
    config: TokenizerConfig
    inputs: Inputs
    recipe: Recipe
    workspace: Path
    tokenizer: Tokenizer | None
    """The pretrained tokenizer, or None if one is to be trained."""
    choose_vocab_size: Callable[[int], int]
    history: SplitHistory

    def build_dataset(self, texts: Iterable[str] | None) -> Manifest:
        for name in (DROPPED, LEAKS):
            (self.workspace / name).touch()
        if texts is None and self._is_tokenized():
            return self._build_from_tokens()
        benchmarks = BenchmarkIndex(self.inputs.benchmarks, self.data) if self.inputs.benchmarks else None
        with closing(Corpus(self.workspace)) as corpus:
            corpus.append_batches(clean_batches(self.inputs.iterate_batches(texts), self.data))
            if self.data.dedup != "none":
                dedup.drop_exact_duplicates(corpus)
            if self.data.dedup == "near":
                dedup.drop_near_duplicates(corpus)
            if benchmarks:
                drop_contaminated(corpus, benchmarks)
            self._require_text(corpus)
            records = self.history.select_records(corpus)
            partitioner = Partitioner(
                corpus, self.data, records, self.workspace, keeps_tails=self.history.keeps_tails
            )
            spans = partitioner.partition_corpus(self.inputs.test_names)
            write_history(self.workspace, corpus, spans, records)
            provenance = Provenance(
                documents=corpus.count_documents(),
                files=self.inputs.finder.report,
                boilerplate_bytes=corpus.boilerplate_bytes,
                split_method=partitioner.methods["val"],
                leakage=partitioner.leakage["val"],
                test_method=partitioner.methods.get("test"),
                test_leakage=partitioner.leakage["test"],
            )
            return self._build_from_text(corpus, spans, provenance)

    def _require_text(self, corpus: Corpus) -> None:
        if not len(corpus.kept):
            causes = [
                f"{count:,} dropped ({reason})" for reason, count in corpus.count_documents().dropped.items()
            ]
            causes += [
                f"{len(names):,} skipped ({reason})"
                for reason, names in self.inputs.finder.report.skipped.items()
            ]
            raise UserError(
                f"There is no text to train on in {', '.join(self.data.sources) or 'the texts given'}"
                f"{': ' if causes else ''}{', '.join(causes)}. Name text files, or relax the filters."
            )

    def _build_from_text(self, corpus: Corpus, spans: dict[Split, Spans], provenance: Provenance) -> Manifest:
        text_bytes = {split: count_span_bytes(spans[split]) for split in SPLITS}
        tokenizer, requested_size = self.tokenizer, None
        if tokenizer is None and self.config.kind == "char":
            characters = _list_characters(corpus.spool, np.concatenate(list(spans.values())))
            tokenizer = train_char(characters, end_of_text=len(corpus.kept) > 1)
        elif tokenizer is None:
            requested_size = self.choose_vocab_size(text_bytes["train"])
            train = train_bpe if self.config.kind == "bpe" else train_hf
            pattern = () if self.config.pattern == "auto" else (self.config.pattern,)
            tokenizer = train(
                _sample_texts(corpus.spool, spans["train"], get_sample_byte_count(requested_size)),
                requested_size,
                *pattern,
            )
        tokens = encode_corpus(corpus, spans, tokenizer)
        return self._write_shards(tokenizer, tokens, provenance, text_bytes, requested_size)

    def _is_tokenized(self) -> bool:
        """Whether the sources are token files. Beside them, a directory's other files are skipped."""
        files = self.inputs.files
        tokens = [file for file in files if is_token_file(file)]
        named = any(file.named for file in tokens) or len(tokens) == len(files)
        if not named and not (self.tokenizer and any(map(is_named_val, tokens))):
            return False
        if text := next((file for file in files if file.named and not is_token_file(file)), None):
            raise UserError(
                f"{text.name} is text and {tokens[0].name} holds tokens. Give one kind or the other."
            )
        if self.inputs.benchmarks:
            raise UserError(
                "Token files cannot be decontaminated. Give their text, or set data.decontaminate=[]."
            )
        return True

    def _build_from_tokens(self) -> Manifest:
        if self.tokenizer is None:
            raise UserError(
                "Token files need the tokenizer that made them. Set tokenizer.kind=gpt2, "
                "or tokenizer.kind=file and tokenizer.path."
            )
        size = self.tokenizer.vocab_size
        groups: dict[Split, list[TokenFile]] = {split: [] for split in SPLITS}
        for file in self.inputs.files:
            if not is_token_file(file):
                self.inputs.finder.record_skipped(file.name, "beside token files")
                continue
            default: Split = "val" if is_named_val(file) and not self.data.val_files else "train"
            split = self.inputs.find_named_split(file.name, file) or default
            groups[split].append(TokenFile.read_header(file, size))
            self.inputs.finder.report.read += 1
        train, val, test = (sum(file.length for file in groups[split]) for split in SPLITS)
        if not train:
            raise UserError("The token files hold no training tokens. Add a file such as train.bin.")
        if self.data.weights:
            assign_patterns([file.file.name for file in groups["train"]], self.data.weights)
        # A split without files of its own is the end of the training files. A token is about 4 bytes.
        val_start = train if val else int(train * (1 - get_val_fraction(self.data, 4 * train)))
        test_start = val_start if test else max(val_start - int(self.data.test_fraction * (train + val)), 0)
        ranges: dict[Split, tuple[list[TokenFile], int, int]] = {
            "train": (groups["train"], 0, test_start),
            "val": (groups["train"] + groups["val"], val_start, train + val),
            "test": (groups["test"], 0, test) if test else (groups["train"], test_start, val_start),
        }
        tokens = (block for split in SPLITS for block in _read_token_blocks(split, *ranges[split], size))
        provenance = Provenance(
            files=self.inputs.finder.report,
            split_method="files" if val else "contiguous",
            test_method="files" if test else "contiguous" if self.data.test_fraction else None,
        )
        return self._write_shards(self.tokenizer, tokens, provenance, None, None)

    def _write_shards(
        self,
        tokenizer: Tokenizer,
        tokens: Iterable[TokenBlock],
        provenance: Provenance,
        text_bytes: dict[Split, int] | None,
        vocab_size_asked: int | None,
    ) -> Manifest:
        writer = ShardWriter(self.workspace, tokenizer.vocab_size)
        shards: dict[Split, dict[str, int]] = {}
        counts = dict.fromkeys(SPLITS, np.zeros(tokenizer.vocab_size, dtype=np.int64))
        with closing(SourceLog(self.workspace)) as source_log:
            for split, blocks in groupby(tokens, lambda block: block.split):
                shards[split], counts[split] = writer.write_split(
                    split, source_log.record_split(split, blocks)
                )
        for split in SPLITS if provenance.test_method else SPLITS[:2]:
            if not shards.get(split):
                raise UserError(f"The text is too short: its {split} split has 0 tokens. Add more text.")
        if text_bytes is None:
            text_bytes = {split: int(counts[split] @ tokenizer.get_byte_lengths()) for split in SPLITS}
        tokenizer.save(self.workspace / TOKENIZER)
        writer.digest.update(tokenizer.fingerprint.encode())
        return Manifest(
            **dict(provenance),
            fingerprint=writer.digest.hexdigest(),
            tokenizer_kind=self.config.kind,
            tokenizer_hash=xxhash.xxh3_128_hexdigest((self.workspace / TOKENIZER).read_bytes()),
            vocab_size=tokenizer.vocab_size,
            vocab_size_asked=vocab_size_asked,
            vocab_used=float(np.mean(counts["train"] + counts["val"] > 0)),
            tokens=SplitCounts.model_validate({split: int(counts[split].sum()) for split in SPLITS}),
            text_bytes=SplitCounts.model_validate(text_bytes),
            shards=shards,
            checksums=writer.checksums,
            recipe=self.recipe,
        )


def _read_token_blocks(
    split: Split, files: list[TokenFile], start: int, stop: int, vocab_size: int
) -> Iterator[TokenBlock]:
    for file in files:
        for ids in read_tokens([file], start, stop, vocab_size):
            yield TokenBlock(split, [(file.file.name, ids)])
        start, stop = start - file.length, stop - file.length


def _list_characters(spool: Spool, spans: Spans) -> list[str]:
    seen = np.zeros(0x110000, dtype=bool)
    for block in spool.iterate_blocks(spans, "Listing characters"):
        seen[to_code_points(block.text)] = True
    seen[ord(DOCUMENT_SEPARATOR)] = False
    return [chr(point) for point in np.flatnonzero(seen)]


def _sample_texts(spool: Spool, spans: Spans, size: int) -> Iterator[bytes]:
    """Yield about `size` bytes in small shuffled parts, so that a trainer can stop early without bias."""
    total = count_span_bytes(spans)
    parts = [part for _, part in spool.plan_blocks(spans, max(2**14, min(total // 10_000, 2**20)))]
    random.Random(0).shuffle(parts)
    for part in create_progress_bar("Counting pre-tokens", iterable=parts[: len(parts) * size // total + 1]):
        yield from spool.read_spans(part).split(DOCUMENT_SEPARATOR)

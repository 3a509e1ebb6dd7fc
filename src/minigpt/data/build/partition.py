"""Partitioning the corpus into training, validation and test text, with no leak between any two."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from minigpt.config import DataConfig
from minigpt.data.build.corpus import Corpus
from minigpt.data.build.history import SplitRecord, locate_recorded_spans
from minigpt.data.build.split import TOLERANCE, SplitSpans, get_val_fraction, split_spans
from minigpt.data.build.spool import Spans, count_span_bytes, intersect_spans, merge_spans, subtract_spans
from minigpt.data.filters.leaks import remove_leaks
from minigpt.data.manifest import SPLIT_NAMES, Leakage, Split, SplitMethod
from minigpt.data.mixture import assign_patterns
from minigpt.errors import UserError

_MAX_NEW_FRACTION = 0.5  # of added text, to make up for an inherited split that is too small


class Partitioner:
    """Takes each held-out split from the remaining text, and checks it against all that then remains."""

    def __init__(
        self,
        corpus: Corpus,
        data: DataConfig,
        records: Sequence[SplitRecord],
        workspace: Path,
        *,
        keeps_tails: bool,
    ) -> None:
        self.corpus, self.data, self.workspace, self.keeps_tails = corpus, data, workspace, keeps_tails
        self.remaining = corpus.spans[corpus.kept]
        self.methods: dict[Split, SplitMethod] = {}
        self.leakage: dict[Split, Leakage] = {"val": Leakage(), "test": Leakage()}
        self._known, self._inherited = locate_recorded_spans(corpus, records)
        self._patterns = np.zeros(len(corpus.names), dtype=int)

    def partition_corpus(self, test_names: Collection[str]) -> dict[Split, Spans]:
        """`test_names` are the sources that data.test_files matched."""
        corpus, data, test = self.corpus, self.data, self.remaining[:0]
        if data.weights:
            sources = np.unique(corpus.find_sources(self.remaining[~corpus.held_out[corpus.kept]]))
            self._patterns[sources] = assign_patterns(
                [corpus.names[index] for index in sources], data.weights
            )
        stratum_bytes = [count_span_bytes(spans) for spans in self._list_strata()]
        if data.test_files:
            is_test = np.array([name in test_names for name in corpus.names])
            test = self._hold_out_files("test", is_test[corpus.find_sources(self.remaining)])
        if data.val_files:
            val = self._hold_out_files("val", corpus.held_out[corpus.find_documents(self.remaining)])
        else:
            sizes = [count_span_bytes(spans) for spans in self._list_strata()]
            val = self._hold_out_fractions("val", [get_val_fraction(data, max(size, 1)) for size in sizes])
        # A test fraction is taken last, so that it does not change the validation split.
        if data.test_fraction and not data.test_files:
            fractions = [
                min(data.test_fraction * size / max(count_span_bytes(spans), 1), 1)
                for size, spans in zip(stratum_bytes, self._list_strata(), strict=True)
            ]
            test = self._hold_out_fractions("test", fractions)
        return {"train": self.remaining, "val": val, "test": test}

    def _list_strata(self) -> list[Spans]:
        """The remaining text of each pattern of data.weights, or all of it."""
        if not self.data.weights:
            return [self.remaining]
        patterns = self._patterns[self.corpus.find_sources(self.remaining)]
        return [self.remaining[patterns == index] for index in range(len(self.data.weights))]

    def _hold_out_files(self, split: Split, is_named: np.ndarray) -> Spans:
        if is_named.all() or not is_named.any():
            empty_split = "training" if is_named.all() else SPLIT_NAMES[split]
            raise UserError(
                f"data.{split}_files leaves no text for {empty_split}. Name other files, or set it to []."
            )
        splits = SplitSpans(self.remaining[~is_named], self.remaining[is_named], "files")
        return self._commit_split(split, self._remove_leaks(split, splits, self.remaining))

    def _hold_out_fractions(self, split: Split, fractions: Sequence[float]) -> Spans:
        parts = [
            self._split_stratum(split, spans, fraction)
            for spans, fraction in zip(self._list_strata(), fractions, strict=True)
            if len(spans)
        ]
        splits = parts[0]
        if len(parts) > 1 or splits.method == "inherited":
            splits = _join_splits(parts, "stratified" if len(parts) > 1 else "inherited")
            self._remove_leaks(split, splits, np.concatenate([splits.train, splits.val]))
        return self._commit_split(split, splits)

    def _split_stratum(self, split: Split, spans: Spans, fraction: float) -> SplitSpans:
        """Recorded text keeps its split, and new text makes up what the held-out split then lacks."""
        if len(self._known) and self.data.split != "contiguous":
            recorded, new = intersect_spans(spans, self._known), subtract_spans(spans, self._known)
            held_out = intersect_spans(recorded, self._inherited[split])
            if len(recorded) and (len(held_out) or len(new)):
                target = fraction * count_span_bytes(spans)
                deficit = target - count_span_bytes(held_out)
                added = SplitSpans(new, new[:0], "inherited")
                if len(new) and deficit > TOLERANCE * target:
                    added = self._split_new(
                        split, new, min(deficit / count_span_bytes(new), _MAX_NEW_FRACTION)
                    )
                old = SplitSpans(subtract_spans(recorded, held_out), held_out, "inherited")
                return _join_splits([old, added], "inherited")
        return self._split_new(split, spans, fraction)

    def _split_new(self, split: Split, spans: Spans, fraction: float) -> SplitSpans:
        splits = split_spans(self.corpus, spans, fraction, self.data, keeps_tails=self.keeps_tails)
        return self._remove_leaks(split, splits, spans)

    def _remove_leaks(self, split: Split, splits: SplitSpans, spans: Spans) -> SplitSpans:
        if self.data.leak_words and len(splits.train) and len(splits.val):
            self.leakage[split] += remove_leaks(self.corpus, spans, splits, split, self.data, self.workspace)
        return splits

    def _commit_split(self, split: Split, splits: SplitSpans) -> Spans:
        if not len(splits.train):
            raise UserError(
                f"The text is too short: its train split has 0 tokens after the {SPLIT_NAMES[split]} split. "
                f"Add more text, or lower data.{split}_fraction."
            )
        self.remaining, self.methods[split] = splits.train, splits.method
        return splits.val


def _join_splits(parts: Sequence[SplitSpans], method: SplitMethod) -> SplitSpans:
    train, val = zip(*((part.train, part.val) for part in parts), strict=True)
    return SplitSpans(merge_spans(np.concatenate(train)), merge_spans(np.concatenate(val)), method)

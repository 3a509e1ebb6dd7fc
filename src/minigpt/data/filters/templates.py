"""Template detection: text that recurs throughout a corpus, such as a system prompt or a log format.

A template is part of the data distribution. It belongs in both splits, so the leak check masks it and
compares only the remaining words.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from minigpt.data.build.spool import Block, Spans, Spool, count_span_bytes, get_span_lengths, is_record
from minigpt.data.filters.ngrams import HashSet, Words, find_words, hash_ngrams, mix_bits, sort_unique

NGRAM_WORDS = 5
# An n-gram belongs to a template if it occurs in more records than either of these limits...
MAX_RECORD_COUNT, MAX_RECORD_SHARE = 100, 0.2
# ...or more often than this in continuous text.
MAX_OCCURRENCES = 20
# The frequent n-grams of ordinary prose stay below this share, both of the words and of the records.
_MIN_SHARE = 0.05
_SAMPLE_BYTES, _SAMPLE_CHUNK_BYTES = 2**21, 2**15


@dataclass(frozen=True)
class Template:
    ngrams: HashSet
    word_share: float
    """The share of the corpus's words that it covers, estimated on a sample."""

    def mask_words(self, words: Words, span_starts: np.ndarray) -> Words:
        """The `words` that no template n-gram covers."""
        if not len(self.ngrams.hashes):
            return words
        hashes, firsts = hash_ngrams(words, NGRAM_WORDS, span_starts)
        covered, hits = np.zeros(len(words.hashes), dtype=bool), firsts[self.ngrams.find_members(hashes)]
        for offset in range(NGRAM_WORDS):
            covered[hits + offset] = True
        return words.select_words(~covered)


def find_template(spool: Spool, spans: Spans, *, is_continuous: bool) -> Template:
    """Count n-grams in a sample of `spans`. With `is_continuous`, no span is treated as a record."""
    sample, records = _draw_sample(spool, spans)
    records &= not is_continuous
    lengths = get_span_lengths(sample) + 1
    block = Block(spool.read_spans(sample), 0, lengths.cumsum() - lengths, sample[:, 0])
    words = find_words(block.text)
    hashes, firsts = hash_ngrams(words, NGRAM_WORDS, block.starts)
    span_indices = block.get_span_indices(words.starts).astype(np.uint64)[firsts]
    sample_share = count_span_bytes(sample) / count_span_bytes(spans)

    def find_frequent(values: np.ndarray, limit: float) -> tuple[np.ndarray, np.ndarray]:
        values, counts = np.unique(values, return_counts=True)
        is_frequent = counts > max(limit * sample_share, 2 if sample_share == 1 else 5)
        return values[is_frequent], counts[is_frequent]

    in_text, _ = find_frequent(hashes[~records[span_indices]], MAX_OCCURRENCES)
    record_limit = min(MAX_RECORD_COUNT, MAX_RECORD_SHARE * len(spans))
    in_records, _ = find_frequent(hashes[records[span_indices]], record_limit)
    # Count each candidate again, once per record.
    hits = np.flatnonzero(records[span_indices])
    hits = hits[HashSet([in_records]).find_members(hashes[hits])]
    _, first_occurrences = np.unique(hashes[hits] + mix_bits(span_indices[hits]), return_index=True)
    in_records, record_counts = find_frequent(hashes[hits[first_occurrences]], record_limit)

    ngrams = HashSet([in_text, in_records])
    content_word_count = len(Template(ngrams, 0.0).mask_words(words, block.starts).hashes)
    word_share = 1 - content_word_count / len(words.hashes) if len(words.hashes) else 0.0
    is_prose = word_share < _MIN_SHARE and record_counts.max(initial=0) <= _MIN_SHARE * len(sample)
    if is_prose or (word_share > 0.9995 and not records.any() and _is_repetition(block, words)):
        return Template(HashSet([]), 0.0)
    return Template(ngrams, word_share)


def _draw_sample(spool: Spool, spans: Spans) -> tuple[Spans, np.ndarray]:
    """Random records and chunks of longer spans, about _SAMPLE_BYTES in all, and which ones are records."""
    rng, share = np.random.default_rng(0), _SAMPLE_BYTES / count_span_bytes(spans)
    records = is_record(spans)
    if share >= 1:
        return spans, records
    # Neighbouring records are drawn together, because they are read in one call.
    run_length = 1 + len(spans) // 20_000
    is_drawn = (rng.random(len(spans) // run_length + 1) < share).repeat(run_length)[: len(spans)]
    chunks = [chunk for _, chunk in spool.plan_blocks(spans[~records], _SAMPLE_CHUNK_BYTES)]
    drawn_chunks = [chunks[index] for index in rng.permutation(len(chunks))[: int(share * len(chunks)) + 1]]
    drawn_records = spans[records & is_drawn] if (records & is_drawn).any() else spans[records][:1]
    sample = np.concatenate(list(chain([drawn_records], drawn_chunks)))
    return sample, np.arange(len(sample)) < len(drawn_records)


def _is_repetition(block: Block, words: Words) -> bool:
    """Whether the text consists of copies of its own lines or passages, with no variable fields."""
    lines, (passages, _) = block.text.split(b"\n"), hash_ngrams(words, 64, block.starts)
    return 2 * len(set(lines)) < len(lines) or 2 * len(sort_unique(passages)) < len(passages)

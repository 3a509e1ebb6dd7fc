"""Dropping documents that repeat an earlier one, exactly or nearly.

Two documents are similar when the Jaccard similarity of their sets of word 5-grams reaches THRESHOLD. MinHash
and locality-sensitive hashing only propose clusters. The similarity is then computed from the text, and
always against a document that is kept, so transitive weak matches cannot drop unrelated documents.

Similarity is enough to drop an edition of a book. Records are also similar when they share a prompt or a
context, so a record is dropped only if it has no content of its own.
"""

from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from minigpt.console import create_progress_bar
from minigpt.data.build.corpus import Corpus
from minigpt.data.build.spool import Block, get_span_lengths, is_record
from minigpt.data.filters.components import label_components
from minigpt.data.filters.edits import EditedText
from minigpt.data.filters.ngrams import find_words, hash_ngrams, mix_bits, sort_unique
from minigpt.tokenizer.parallel import parallel_map

SHINGLE_WORDS = 5
THRESHOLD = 0.7

# A signature is 16 bands of 4 hashes. A pair is proposed if a whole band agrees: at similarity 0.85 that
# fails once in 100,000, at 0.7 once in 80.
_BAND_COUNT, _HASH_COUNT = 16, 64
_MULTIPLIERS = mix_bits(np.arange(1, _HASH_COUNT + 1, dtype=np.uint64)).astype(np.uint32) | 1
# Pairs whose signatures agree in fewer positions are skipped: 3 standard deviations under THRESHOLD.
_MIN_AGREEMENT = 34
# A larger cluster of similar documents is the product of a template, and all of it is kept.
MAX_CLUSTER_SIZE = 8
# In a shorter document, every difference is content.
MIN_BYTES = 200
# Past this size, documents are compared on a sample of their shingles, chosen by hash.
_EXACT_BYTES = 2**22

DropDecisions = Iterator[tuple[int, dict[str, Any]]]


def drop_exact_duplicates(corpus: Corpus) -> None:
    documents = _sort_by_priority(corpus)
    _, firsts, groups = np.unique(corpus.digests[documents], return_index=True, return_inverse=True)
    originals = documents[firsts[groups]]
    is_copy = (originals != documents) & ~corpus.held_out[documents]
    is_copy &= get_span_lengths(corpus.spans)[documents] == get_span_lengths(corpus.spans)[originals]
    pairs = zip(documents[is_copy], originals[is_copy], strict=True)
    corpus.drop_documents(
        "exact_duplicate", ((copy, {"matched": corpus.get_location(original)}) for copy, original in pairs)
    )


def drop_near_duplicates(corpus: Corpus) -> None:
    documents = _sort_by_priority(corpus)
    documents = documents[get_span_lengths(corpus.spans)[documents] >= MIN_BYTES]
    if len(documents) > 1:
        clusters = _find_clusters(corpus, documents)
        corpus.drop_documents(
            "near_duplicate", (v for cluster in clusters for v in _verify_cluster(corpus, cluster))
        )


def _sort_by_priority(corpus: Corpus) -> np.ndarray:
    """Order the documents so that the first of two duplicates is kept: data.val_files, then by name."""
    documents: np.ndarray = corpus.kept[np.argsort(~corpus.held_out[corpus.kept], kind="stable")]
    return documents


def _compute_min_hashes(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """The documents of `block` that have a shingle, and each one's minimum under every hash function."""
    words = find_words(block.text)
    hashes, firsts = hash_ngrams(words, SHINGLE_WORDS, block.starts)
    bounds = firsts.searchsorted(words.starts.searchsorted(block.starts))
    present = np.flatnonzero(np.diff(bounds, append=len(firsts)))
    shingles, bounds = (hashes >> 32).astype(np.uint32), bounds[present]
    minima, permuted = np.empty((_HASH_COUNT, len(present)), dtype=np.uint32), np.empty_like(shingles)
    for multiplier, row in zip(_MULTIPLIERS, minima, strict=True):
        np.minimum.reduceat(np.multiply(shingles, multiplier, out=permuted), bounds, out=row)
    return block.first_span + present, minima.T


def _compute_signatures(corpus: Corpus, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """8-bit MinHash signatures, so that a band is a uint32, and a mask of the documents with shingles."""
    signatures = np.zeros((len(documents), _HASH_COUNT), dtype=np.uint8)
    has_shingles = np.zeros(len(documents), dtype=bool)
    blocks = corpus.spool.iterate_blocks(corpus.spans[documents], "Finding near-duplicates")
    previous = np.empty(0)
    for rows, minima in parallel_map(_compute_min_hashes, blocks):
        if len(rows):
            if has_shingles[rows[0]]:  # a further part of a long document
                minima = np.minimum(minima, previous)
            signatures[rows], has_shingles[rows], previous = (
                (minima * _MULTIPLIERS[0]) >> 24,
                True,
                minima[-1],
            )
    return signatures, has_shingles


def _find_band_collisions(
    signatures: np.ndarray, band: int, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The `rows` whose `band` equals that of an earlier row, and for each the nearest such row."""
    keys = signatures.view(np.uint32)[rows, band].astype(np.uint64) << 32
    keys |= rows.astype(np.uint64)
    keys.sort()
    collisions = np.flatnonzero(keys[1:] ^ keys[:-1] < 2**32)
    return keys[collisions + 1].astype(np.uint32), keys[collisions].astype(np.uint32)


def _find_clusters(corpus: Corpus, documents: np.ndarray) -> Iterator[list[int]]:
    """The small clusters of documents with similar signatures, each in order of priority."""
    signatures, has_shingles = _compute_signatures(corpus, documents)
    rows, edges = np.flatnonzero(has_shingles), []
    for band in range(_BAND_COUNT):
        pairs = np.stack(_find_band_collisions(signatures, band, rows))
        for part in np.array_split(pairs, pairs.shape[1] // 2**16 + 1, axis=1):
            agreement = np.count_nonzero(signatures[part[0]] == signatures[part[1]], axis=1)
            edges.append(part[:, agreement >= _MIN_AGREEMENT])
    labels = label_components(len(documents), *np.concatenate(edges, axis=1))
    cluster_sizes = np.bincount(labels)[labels]
    rows = np.flatnonzero((cluster_sizes > 1) & (cluster_sizes <= MAX_CLUSTER_SIZE))
    rows = rows[labels[rows].argsort(kind="stable")]
    for _, cluster in groupby(create_progress_bar("Comparing", iterable=rows), labels.__getitem__):
        yield documents[list(cluster)].tolist()


def _verify_cluster(corpus: Corpus, cluster: list[int]) -> DropDecisions:
    sampling_stride = int(get_span_lengths(corpus.spans[cluster]).max()) // _EXACT_BYTES + 1

    @cache
    def get_shingles(document: int) -> np.ndarray:
        blocks = corpus.spool.iterate_blocks(corpus.spans[document : document + 1], overlap=256)
        parts = (hash_ngrams(find_words(block.text), SHINGLE_WORDS, block.starts)[0] for block in blocks)
        return sort_unique(np.concatenate([part[part <= (2**64 - 1) // sampling_stride] for part in parts]))

    @cache
    def get_text(document: int) -> EditedText:
        return EditedText(corpus.spool.read(*corpus.spans[document].tolist()))

    def compute_jaccard(first_document: int, other: int) -> float:
        both = np.concatenate([get_shingles(first_document), get_shingles(other)])
        union = len(sort_unique(both))
        return (len(both) - union) / max(union, 1)

    def is_copy(document: int, retained: int) -> bool:
        if corpus.is_whole_file(document) and not is_record(corpus.spans[[document]])[0]:
            return True
        if sampling_stride > 1:  # too long to compare word by word
            return False
        siblings = [get_text(other) for other in cluster if other not in (document, retained)]
        return get_text(document).is_copy_of(get_text(retained), siblings)

    retained_documents = cluster[:1]
    for document in cluster[1:]:
        for retained in [] if corpus.held_out[document] else retained_documents:
            if (similarity := compute_jaccard(document, retained)) >= THRESHOLD and is_copy(
                document, retained
            ):
                yield document, {"matched": corpus.get_location(retained), "similarity": round(similarity, 3)}
                break
        else:
            retained_documents.append(document)

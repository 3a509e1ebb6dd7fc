"""Connected components of a graph, by vectorized union-find."""

import numpy as np


def label_components(node_count: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each node, the lowest node of its component. The edges are (sources[i], targets[i])."""
    labels = np.arange(node_count)
    while (is_unmerged := labels[sources] != labels[targets]).any():
        sources, targets = labels[sources[is_unmerged]], labels[targets[is_unmerged]]
        np.minimum.at(labels, np.maximum(sources, targets), np.minimum(sources, targets))
        while not np.array_equal(labels, parents := labels[labels]):  # path compression
            labels = parents
    return labels


def label_by_shared_key(node_count: int, nodes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Component labels, where nodes[i] holds keys[i] and nodes with a common key are connected."""
    order = keys.argsort()
    nodes, keys = nodes[order], keys[order]
    repeats = np.flatnonzero(keys[1:] == keys[:-1])
    return label_components(node_count, nodes[repeats], nodes[repeats + 1])

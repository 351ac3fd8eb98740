"""Lays out sequences as a prefix tree, for the trainer's rows.

The nodes are in depth-first order, so a node's descendants follow it without a gap:
node i attends to node j exactly when j <= i < subtree_end[j].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tree:
    """Sequences merged by their common prefixes, as flat arrays in depth-first order.

    A node's value is a token id.
    `subtree_end[j]` is the index just past node j's last descendant.
    """

    values: np.ndarray  # [nodes]
    positions: np.ndarray  # [nodes], the depth of each
    subtree_end: np.ndarray  # [nodes]
    paths: list[np.ndarray]  # for each sequence, the node of each of its items


def shared_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """The number of leading items that two sequences have in common."""
    length = min(len(a), len(b))
    if length == 0:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def build_tree(sequences: Sequence[np.ndarray]) -> Tree:
    """Merges sequences of one integer type, so that each distinct prefix is one node."""
    most = sum(map(len, sequences))
    values = np.empty(most, sequences[0].dtype if sequences else np.int32)
    positions, subtree_end = np.empty((2, most), np.int32)
    paths = [np.empty(0, np.int32)] * len(sequences)
    size = 0
    previous = path = np.empty(0, np.int32)
    # In sorted order, no sequence shares more with an earlier one than with the one before it.
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        sequence = sequences[index]
        shared = shared_prefix(previous, sequence)
        subtree_end[path[shared:]] = size
        end = size + len(sequence) - shared
        values[size:end] = sequence[shared:]
        positions[size:end] = np.arange(shared, len(sequence))
        path = paths[index] = np.concatenate([path[:shared], np.arange(size, end, dtype=np.int32)])
        previous, size = sequence, end
    subtree_end[path] = size
    return Tree(values[:size], positions[:size], subtree_end[:size], paths)

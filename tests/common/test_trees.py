import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tunix_common.prefix_tree import build_tree


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=8), max_size=10))
def test_each_prefix_is_one_node_that_sees_exactly_its_ancestors(sequences):
    tree = build_tree([np.array(sequence, np.int32) for sequence in sequences])
    prefixes = {tuple(sequence[: n + 1]) for sequence in sequences for n in range(len(sequence))}
    assert len(tree.values) == len(prefixes)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        for depth, node in enumerate(path):
            seen = [j for j in range(len(tree.values)) if j <= node < tree.subtree_end[j]]
            assert tree.values[seen].tolist() == sequence[: depth + 1]
            assert tree.positions[node] == depth

"""Lists and replaces the arrays of an engine's model, in the process that holds the devices."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tunix_sampler.engines.external.layout import Parameter


def list_parameters(state: Any) -> list[Parameter]:
    """One for each leaf of a tree of arrays, in order."""
    return [
        Parameter(
            jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"),
            leaf.shape,
            str(leaf.dtype),
            leaf.shape[-1] // leaf.sharding.shard_shape(leaf.shape)[-1] if leaf.size > 1 else 1,
        )
        for path, leaf in jax.tree.leaves_with_path(state)
    ]


def replace_leaves(leaves: Sequence[jax.Array], arrays: Mapping[int, np.ndarray]) -> list[Any]:
    """Puts `arrays` on the devices in place of the leaves at those indices.

    Each old leaf is freed before its replacement is placed, because the KV cache leaves no room for
    both.
    """
    replaced = list(leaves)
    for index, array in arrays.items():
        sharding = leaves[index].sharding
        leaves[index].delete()
        replaced[index] = jax.device_put(array, sharding)
    return jax.block_until_ready(replaced)

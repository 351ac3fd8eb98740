"""Brings a snapshot that is spread over several hosts into the memory of one."""

import jax
import numpy as np

from tunix_common.models.decoder import Params
from tunix_common.models.placement import Placement
from tunix_common.models.tensors import LAYERS


class Gatherer:
    """Copies sharded weights into host memory, for host 0 to publish.

    It replicates one layer at a time, because no device has room for the whole model.
    """

    def __init__(self, placement: Placement) -> None:
        self._whole = jax.jit(lambda array: array, out_shardings=placement.replicated)
        self._layer = jax.jit(
            lambda stacks, layer: {name: stack[layer] for name, stack in stacks.items()},
            out_shardings=placement.replicated,
        )

    def gather(self, snapshot: Params, *, keep: bool) -> dict[str, np.ndarray]:
        """A collective, so every host must call it. Without `keep`, the result is empty."""
        kept = {
            name: np.empty(array.shape, array.dtype) for name, array in snapshot.items() if keep
        }
        stacks = {name: array for name, array in snapshot.items() if name.startswith(LAYERS)}

        def take(parts: Params, *index: int) -> None:
            for name, part in jax.block_until_ready(parts).items():
                if keep:
                    kept[name][index] = np.asarray(part)

        for name in sorted(snapshot.keys() - stacks.keys()):
            take({name: self._whole(snapshot[name])})
        for layer in range(max(map(len, stacks.values()))):
            take(self._layer(stacks, np.int32(layer)), layer)
        return kept

"""What the sampler adds to vLLM's worker, in vLLM's own process."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from tunix_sampler.engines.external.arrays import list_parameters, replace_leaves


class WeightsExtension:
    """vLLM makes this a base class of its worker, whose methods `collective_rpc` can call."""

    model_runner: Any

    def tunix_parameters(self) -> list[tuple[Any, ...]]:
        return [tuple(parameter) for parameter in list_parameters(self.model_runner.state)]

    def tunix_load(self, folder: str) -> None:
        """Each file is named for a leaf of the model's state, and holds its new bytes."""
        runner = self.model_runner
        leaves, structure = jax.tree.flatten(runner.state)
        files = {int(file.name): file for file in Path(folder).iterdir()}
        arrays = {
            index: np.asarray(np.memmap(file, leaves[index].dtype, "r", shape=leaves[index].shape))
            for index, file in files.items()
        }
        runner.state = jax.tree.unflatten(structure, replace_leaves(leaves, arrays))
        # Without this, the runner would go on with the old arrays.
        runner.refresh_state_leaves()

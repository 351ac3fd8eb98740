"""Replaces the arrays of an external engine's model, in the process that holds the devices."""

from pathlib import Path
from typing import Any

import jax

from tunix_common.config.lora import LoraConfig
from tunix_common.models.config import read_model_config
from tunix_sampler.engines.external.layout import EngineLayout
from tunix_sampler.engines.staging import Stager


class EngineState:
    """An engine's tree of arrays, whose weights a `Stager` has taken over.

    The engine has loaded the run's model itself. The constructor loads it again, so that the join
    check also tests our mapping of tensors to arrays. It raises BadWeights if that has a gap.
    """

    def __init__(
        self, tree: Any, folder: Path, precision: str, lora: LoraConfig | None, room: float
    ) -> None:
        recipes = EngineLayout(read_model_config(folder)).recipes(tree)
        self._leaves, self._structure = jax.tree.flatten(tree)
        self.stager = Stager(recipes, folder, precision, lora, room)
        self.stager.load({index: self._leaves[index] for index in recipes})

    @property
    def leaves(self) -> list[jax.Array]:
        """As they are since the last swap."""
        return [self.stager.arrays.get(index, leaf) for index, leaf in enumerate(self._leaves)]

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self._structure, self.leaves)

"""Holds an engine's weights on its devices, and stages the next version beside them.

Staging runs while the engine serves, and needs room for a second copy of the weights. With LoRA,
that room holds the base model instead: only the adapter is staged, and the swap merges the two.
Whatever has no room stays on the host, and is uploaded during the swap, in place of its old array.
"""

import heapq
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import Array

from tunix_common.config.lora import LoraConfig
from tunix_common.models.adapters import adapter_shapes
from tunix_common.models.config import read_model_config
from tunix_common.models.parameters import factor_names
from tunix_common.models.tensors import StoredTensors, tensor_shapes
from tunix_sampler.engines.assembly import Assembler, Recipe, device_bytes
from tunix_sampler.engines.updates import STAGING_THREADS

Key = TypeVar("Key")


def room_for_updates(weights: Any, free: float, longest_sequence: float) -> int:
    """How many of a device's `free` bytes to keep from the KV cache, for staging these weights.

    The cache keeps at least half of them, and at least twice the bytes of the longest sequence.
    """
    sizes = [device_bytes(leaf) for leaf in jax.tree.leaves(weights)]
    wanted = sum(sizes) + _working_bytes(sizes)
    return max(int(min(wanted, free / 2, free - 2 * longest_sequence)), 0)


def _working_bytes(sizes: list[int]) -> int:
    """The most that uploads take up: one in each thread, and those whose programs have yet to run."""
    return sum(heapq.nlargest(STAGING_THREADS, sizes)) + max(sizes)


@dataclass
class _Staged(Generic[Key]):
    """What has arrived of one update."""

    number: int
    built: dict[Key, Array] = field(default_factory=dict)
    unfinished: dict[Key, dict[str, Array]] = field(default_factory=dict)
    """The uploads for each array that is fused from several, until the last one is there."""
    on_host: dict[str, np.ndarray] = field(default_factory=dict)
    adapter: dict[str, Array] = field(default_factory=dict)


class Stager(Generic[Key]):
    """An engine's arrays, under the keys of their recipes, and the update that is being staged.

    Updates have rising numbers. `stage` and `discard` may be called from any thread at any time,
    and a tensor that arrives after its update was discarded is dropped.
    """

    def __init__(
        self,
        recipes: Mapping[Key, Recipe],
        folder: Path,
        dtype: Any,
        lora: LoraConfig | None,
        room: float = math.inf,
    ) -> None:
        """Compiles. `folder` has the run's model, and `room` is in bytes on each device."""
        model = read_model_config(folder)
        shapes = tensor_shapes(model)
        self.arrays: dict[Key, Array] = {}
        """The weights that serve."""
        self._recipes = recipes
        self._stored = StoredTensors(folder, model)
        self._assembler = Assembler(recipes.values(), shapes, dtype, lora)
        self._factors = adapter_shapes(lora, shapes) if lora else {}
        self._sizes = {key: device_bytes(recipe.target) for key, recipe in recipes.items()}
        self._largest = max(self._sizes.values())
        self._keys_of: dict[str, set[Key]] = defaultdict(set)
        for key, recipe in recipes.items():
            for name in recipe.sources:
                self._keys_of[name].add(key)
        self._changing = [key for key in recipes if self._is_changing(key)]
        self._with_room = self._fit(room - _working_bytes(list(self._sizes.values())))
        self._base: dict[str, Array] = {}
        self._lock = threading.Lock()
        self._staged: _Staged[Key] = _Staged(0)
        self._queued: deque[Array] = deque()

    @property
    def late_share(self) -> float:
        """The share of the model that has no room, and so is uploaded during each swap."""
        late = sum(self._sizes[key] for key in self._changing if key not in self._with_room)
        return late / sum(self._sizes.values())

    def load(self, replaced: Mapping[Key, Array]) -> None:
        """Loads the run's model as version 0, and frees the arrays that the engine loaded itself."""
        if self._factors:
            names = [name for key in self._with_room for name in self._recipes[key].sources]
            for name in names:
                self._base[name] = self._original(name).block_until_ready()
        self.arrays = dict(replaced)
        # A new adapter changes nothing, so there is none to merge.
        self._rebuild(self._recipes, self._original)

    def stage(self, number: int, name: str, tensor: np.ndarray) -> None:
        keys = self._keys_of.get(name, set())
        early, late = keys & self._with_room, keys - self._with_room
        uploads = {}
        if early or name in self._factors:
            uploads[name] = self._assembler.upload(name, tensor)
        with self._lock:
            self._advance(number)
            staged = self._staged
            if number != staged.number:
                return
            if name in self._factors:
                staged.adapter |= uploads
            if late:
                staged.on_host[name] = tensor
            for key in early:
                sources = staged.unfinished.pop(key, {}) | uploads
                if len(sources) == len(self._recipes[key].sources):
                    staged.built[key] = self._build(key, sources.__getitem__)
                else:
                    staged.unfinished[key] = sources

    def discard(self, number: int) -> None:
        with self._lock:
            self._advance(number + 1)

    def swap(self) -> None:
        """With the engine paused and an update wholly staged: makes `arrays` that update."""
        with self._lock:
            staged = self._staged

            def source(name: str) -> Array:
                if self._factors:
                    return self._assembler.merge(name, self._original(name), staged.adapter)
                return self._assembler.upload(name, staged.on_host[name])

            for key, array in staged.built.items():
                self._free(key)
                self.arrays[key] = array
            self._rebuild([key for key in self._changing if key not in staged.built], source)
            self._advance(staged.number + 1)

    def rebuild_from(self, tensors: Mapping[str, Array]) -> None:
        """With the engine paused: makes `arrays` from tensors on the devices, and stages nothing.

        With LoRA, they are the base model's and the adapter's.
        """
        upload = self._assembler.upload
        adapter = {name: upload(name, tensors[name]) for name in self._factors}
        self._rebuild(
            self._changing,
            lambda name: self._assembler.merge(name, upload(name, tensors[name]), adapter),
        )

    def _is_changing(self, key: Key) -> bool:
        adapted = (factor_names(name)[0] in self._factors for name in self._recipes[key].sources)
        return not self._factors or any(adapted)

    def _fit(self, room: float) -> set[Key]:
        fitting = set()
        for key in self._changing:
            if self._sizes[key] <= room:
                fitting.add(key)
                room -= self._sizes[key]
        return fitting

    def _advance(self, number: int) -> None:
        if number > self._staged.number:
            self._staged = _Staged(number)
            self._queued.clear()

    def _original(self, name: str) -> Array:
        """A tensor of the run's model, as it was before training."""
        if name in self._base:
            return self._base[name]
        return self._assembler.upload(name, self._stored[name])

    def _rebuild(self, keys: Iterable[Key], source: Callable[[str], Array]) -> None:
        """Frees each array before it builds its successor, and so needs no room for both."""
        for key in keys:
            self._free(key)
            self.arrays[key] = self._build(key, source)
        jax.block_until_ready(list(self.arrays.values()))
        self._queued.clear()

    def _free(self, key: Key) -> None:
        # Dropping it is not enough: an external engine keeps references to its first arrays.
        if key in self.arrays:
            self.arrays.pop(key).delete()

    def _build(self, key: Key, source: Callable[[str], Array]) -> Array:
        recipe = self._recipes[key]
        array = self._assembler.build(recipe, [source(name) for name in recipe.sources])
        # A program queues behind the engine's steps, and holds its uploads until it has run. To wait
        # for each would cost a step for each tensor, so wait only when they take too much memory.
        self._queued.append(array)
        while sum(map(device_bytes, self._queued)) > self._largest:
            self._queued.popleft().block_until_ready()
        return array

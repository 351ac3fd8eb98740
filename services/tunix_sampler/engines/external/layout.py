"""Turns Hugging Face's tensors into an engine's own arrays.

Every tensor goes into some array, and every array comes from tensors or is known to hold no weight.
Otherwise the model is refused, because a weight that updates miss would silently stay at version 0.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from tunix_common.models.config import ModelConfig
from tunix_common.weights.pieces import BadWeights

T = TypeVar("T")

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_RENAMES = [
    (r"^vllm_model\.(language_model\.)?", ""),
    (r"\.(kernel|scale|embedding)$", ".weight"),
    (r"^model\.embed\.", "model.embed_tokens."),
    (r"^model\.lm_head$", _HEAD),
]
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_NO_WEIGHT = re.compile(
    r"(^|\.)(rngs?|vision_tower|multi_modal_projector)\.|\.(cos_sin_cache|normalizer|_\w+_scale)$"
)


class Parameter(NamedTuple):
    """The description of one array in an external engine's model, under the engine's name."""

    name: str
    shape: Sequence[int]
    dtype: str
    shards: int
    """How many devices its last axis is split over."""


class EngineLayout:
    """Maps Hugging Face's tensors to the arrays of one running engine.

    Engines rename, transpose, fuse and pad the tensors. The mapping is inferred from the names and
    shapes that the engine lists, and the constructor raises BadWeights if it has a gap.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        shapes: Mapping[str, tuple[int, ...]],
        model: ModelConfig,
    ) -> None:
        self._shapes = shapes
        self._model = model
        self._parameters = {
            index: parameter
            for index, parameter in enumerate(parameters)
            if not _NO_WEIGHT.search(parameter.name)
        }
        used = set()
        for parameter in self._parameters.values():
            names = self._sources(parameter)
            if not shapes.keys() >= set(names):
                raise BadWeights(f"no tensor is known for its array {parameter.name}")
            used.update(names)
        if unused := shapes.keys() - used:
            raise BadWeights(f"it has no place for the tensor {min(unused)}")

    def arrange(
        self, tensors: Mapping[str, np.ndarray], keep: Callable[[int, np.ndarray], T]
    ) -> dict[int, T]:
        """Builds each of the engine's arrays, on several threads.

        `keep` is called with the parameter's index and its array. Its results are returned by
        index.
        """

        def arrange_one(index: int) -> tuple[int, T]:
            parameter = self._parameters[index]
            try:
                array = self._build(parameter, tensors)
            except ValueError as error:
                raise BadWeights(
                    f"its array {parameter.name} has the shape {tuple(parameter.shape)}, which "
                    f"the tensors do not fill ({error})"
                ) from error
            return index, keep(index, np.ascontiguousarray(array, parameter.dtype))

        with ThreadPoolExecutor() as threads:
            return dict(threads.map(arrange_one, self._parameters))

    def _sources(self, parameter: Parameter) -> list[str]:
        name = parameter.name
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if name == _HEAD and self._model.tied_head:
            return [_EMBEDDING]
        module = _module(name)
        return [name.replace(module, part) for part in _FUSED.get(module, [module])]

    def _build(self, parameter: Parameter, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        names, shape = self._sources(parameter), tuple(parameter.shape)
        parts = [tensors[name] for name in names]
        if [part.shape for part in parts] != [self._shapes[name] for name in names]:
            raise ValueError(f"{names[0]} has the shape {parts[0].shape}")
        module, first = _module(names[0]), parts[0]
        if len(parts) > 1:
            array = self._fuse(parts, parameter.shards)
        elif module in ("embed_tokens", "lm_head"):
            # Only vLLM's own JAX models keep the head as [width, vocabulary].
            flipped = parameter.name in ("model.lm_head", _HEAD) and not self._model.tied_head
            array = _pad(first.T if flipped else first, shape)
        elif module in ("q_proj", "k_proj", "v_proj"):
            array = self._by_head(first.T, shape)
        elif module == "o_proj" and len(shape) == 3:
            array = _pad(first.T.reshape(self._model.heads, self._model.head_size, -1), shape)
        else:
            array = first.T
        if array.shape != shape:
            raise ValueError(f"they give {array.shape}")
        return array

    def _by_head(self, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Engines repeat key and value heads until each device has one, and vLLM pads each head."""
        size = self._model.head_size
        heads = array.reshape(*array.shape[:-1], -1, size)
        flat = len(shape) == array.ndim
        copies = (shape[-1] // size if flat else shape[-2]) // heads.shape[-2]
        heads = np.repeat(heads, copies, axis=-2) if copies > 1 else heads
        return heads.reshape(*array.shape[:-1], -1) if flat else _pad(heads, shape)

    def _fuse(self, parts: list[np.ndarray], shards: int) -> np.ndarray:
        """Joins projections as vLLM's PyTorch models do: each device's shard holds a slice of each."""
        parts = [part.T for part in parts]
        if len(parts) == 3 and shards > self._model.kv_heads:
            wide = (*parts[1].shape[:-1], shards * self._model.head_size)
            parts[1:] = [self._by_head(part, wide) for part in parts[1:]]
        slices = [part.reshape(*part.shape[:-1], shards, -1) for part in parts]
        return np.concatenate(slices, axis=-1).reshape(*parts[0].shape[:-1], -1)


def _module(name: str) -> str:
    return name.rpartition(".")[0].rpartition(".")[2]


def _pad(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    extra = [(0, wanted - found) for wanted, found in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else np.pad(array, extra)

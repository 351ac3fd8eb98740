"""Finds how each of an external engine's arrays is made from Hugging Face's tensors.

Every tensor goes into some array, and every array comes from tensors or is known to hold no weight.
Otherwise the model is refused, because a weight that updates miss would silently stay at version 0.
"""

import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from tunix_common.models.config import ModelConfig
from tunix_common.models.tensors import tensor_shapes
from tunix_common.weights.pieces import BadWeights
from tunix_sampler.engines.assembly import Recipe

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_RENAMES = [
    (r"^vllm_model\.(language_model\.)?", ""),
    (r"\.(kernel|scale|embedding)$", ".weight"),
    (r"^model\.embed\.", "model.embed_tokens."),
    (r"^model\.lm_head$", _HEAD),
    (r"\.routed_experts\.w13_weight$", ".gate_up_proj.weight"),
    (r"\.routed_experts\.w2_weight$", ".down_proj.weight"),
]
_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "in_proj_qkvz": ["in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}
_NO_WEIGHT = re.compile(
    r"(^|\.)(rngs?|vision_tower|visual|multi_modal_projector)\."
    r"|\.(cos_sin_cache|normalizer|_\w+_scale)$"
)


class EngineLayout:
    """Maps Hugging Face's tensors to the arrays of a running engine.

    Engines rename, transpose, fuse and pad the tensors. The mapping is inferred from the names,
    shapes and shardings of the engine's arrays.
    """

    def __init__(self, model: ModelConfig) -> None:
        self._model = model

    def recipes(self, tree: Any) -> dict[int, Recipe]:
        """A recipe for each weight, by its index among the leaves. Raises BadWeights at a gap."""
        known = tensor_shapes(self._model).keys()
        recipes = {}
        for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree)):
            name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
            if _NO_WEIGHT.search(name):
                continue
            target = ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
            recipes[index] = self._recipe(name, target)
            if not known >= set(recipes[index].sources):
                raise BadWeights(f"no tensor is known for its array {name}")
        if unused := known - {name for recipe in recipes.values() for name in recipe.sources}:
            raise BadWeights(f"it has no place for the tensor {min(unused)}")
        return recipes

    def _recipe(self, name: str, target: ShapeDtypeStruct) -> Recipe:
        sources = self._sources(name)
        module = _module(sources[0])
        if len(sources) > 1:
            arrange = _fused_experts if target.ndim == 3 else self._fused
            return Recipe(sources, target, transposed=True, arrange=arrange)
        if self._is_left_as_stored(module):
            return Recipe(sources, target, transposed=False)
        if module in ("embed_tokens", "lm_head"):
            # Only vLLM's own JAX models keep the head as [width, vocabulary].
            flipped = name in ("model.lm_head", _HEAD) and not self._model.tied_head
            return Recipe(sources, target, transposed=flipped, arrange=_padded)
        if module in ("q_proj", "k_proj", "v_proj"):
            return Recipe(sources, target, transposed=True, arrange=self._outputs_by_head)
        if module == "o_proj" and target.ndim == 3:
            return Recipe(sources, target, transposed=True, arrange=self._inputs_by_head)
        return Recipe(sources, target, transposed=True)

    def _is_left_as_stored(self, module: str) -> bool:
        """vLLM's TPU backend transposes only the layers that it could quantize.

        The router is one of those in Qwen3 MoE, and not in Qwen3.5, which has the shared expert.
        """
        if module == "gate" and self._model.experts:
            return self._model.experts.shared_width > 0
        return module in ("conv1d", "shared_expert_gate")

    def _sources(self, name: str) -> tuple[str, ...]:
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if name == _HEAD and self._model.tied_head:
            return (_EMBEDDING,)
        module = _module(name)
        return tuple(name.replace(module, part) for part in _FUSED.get(module, [module]))

    def _outputs_by_head(self, parts: list[Array], target: ShapeDtypeStruct) -> Array:
        """The target has its heads in one axis, or in two, of which vLLM pads the last."""
        (array,), size = parts, self._model.head_size
        if target.ndim == array.ndim:
            return self._repeat_heads(array, target.shape[-1] // size)
        repeated = self._repeat_heads(array, target.shape[-2])
        return _padded([repeated.reshape(*array.shape[:-1], -1, size)], target)

    def _inputs_by_head(self, parts: list[Array], target: ShapeDtypeStruct) -> Array:
        return _padded([parts[0].reshape(self._model.heads, self._model.head_size, -1)], target)

    def _fused(self, parts: list[Array], target: ShapeDtypeStruct) -> Array:
        """Joins projections as vLLM's PyTorch models do: each device's shard holds a slice of each."""
        shards = _output_shards(target)
        if len(parts) == 3:
            parts = [parts[0], *(self._repeat_heads(part, shards) for part in parts[1:])]
        slices = [part.reshape(*part.shape[:-1], shards, -1) for part in parts]
        return jnp.concatenate(slices, axis=-1).reshape(*parts[0].shape[:-1], -1)

    def _repeat_heads(self, array: Array, count: int) -> Array:
        """Engines repeat key and value heads until each device has one."""
        heads = array.reshape(*array.shape[:-1], -1, self._model.head_size)
        copies = max(count // heads.shape[-2], 1)
        return jnp.repeat(heads, copies, axis=-2).reshape(*array.shape[:-1], -1)


def _module(name: str) -> str:
    return name.rpartition(".")[0].rpartition(".")[2]


def _output_shards(target: ShapeDtypeStruct) -> int:
    return target.shape[-1] // target.sharding.shard_shape(target.shape)[-1]


def _fused_experts(parts: list[Array], target: ShapeDtypeStruct) -> Array:
    """Each device's shard holds its slice of the gate and then of the up projection, each padded.

    With expert parallelism a device has whole experts, and so there is one slice.
    """
    shards, (experts, inputs, outputs) = _output_shards(target), target.shape
    slices = jnp.stack([part.reshape(*part.shape[:2], shards, -1) for part in parts], axis=3)
    padded = ShapeDtypeStruct((experts, inputs, shards, 2, outputs // (2 * shards)), target.dtype)
    return _padded([slices], padded).reshape(target.shape)


def _padded(parts: list[Array], target: ShapeDtypeStruct) -> Array:
    (array,) = parts
    sizes = zip(target.shape, array.shape, strict=True)
    return jnp.pad(array, [(0, wanted - found) for wanted, found in sizes])

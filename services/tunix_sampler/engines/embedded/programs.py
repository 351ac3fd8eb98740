"""The programs of a decode step. They hold no array, so they compile for any devices.

Each layer has its own arrays for weights and cache, and the layers are unrolled. A scan would compile
more quickly, but XLA may then copy each layer's weights out of their stack at every step. Weights
and the cache are split between the devices by head, and activations are replicated.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import PartitionSpec
from jax.stages import Lowered

from tunix_common.models.config import LayerKind
from tunix_common.models.decoder import Decoder, Layer, Operators, Params, bind
from tunix_common.models.experts import ExpertWeights, mix_experts
from tunix_common.models.parameters import parameters
from tunix_common.models.placement import TENSOR, Placement, shardings_of
from tunix_common.models.routes import RouteFormat
from tunix_sampler.engines.assembly import Recipe
from tunix_sampler.engines.embedded.attention.base import PagedAttention
from tunix_sampler.engines.embedded.batch import DecodeBatch, Draws, LayerInputs, pack, unpack
from tunix_sampler.engines.embedded.cpu_decoder import CpuDecoder, cpu_layer
from tunix_sampler.engines.embedded.recurrence.step import LayerStates, recur_from_states
from tunix_sampler.engines.embedded.sampling import sample

_BY_HEAD = PartitionSpec(None, TENSOR)
_CACHE_BY_HEAD = PartitionSpec(None, None, TENSOR)
_INTO_UNITS: Any = PartitionSpec(None, None, TENSOR)
_FROM_UNITS: Any = PartitionSpec(None, TENSOR)
_EXPERTS_BY_UNIT = ExpertWeights(gate=_INTO_UNITS, up=_INTO_UNITS, down=_FROM_UNITS)

LayerCache = Array | LayerStates
"""A layer's pages of keys and values, or with linear attention its states."""


class StepOutput(NamedTuple):
    """What a step gives the host, with the batch's padding."""

    tokens: Any  # [sequences], one for each draw
    logprobs: Any  # [sequences]
    routes: Any  # [tokens, layers with experts, experts per token], or None without experts


class DeviceWeights(NamedTuple):
    """One version of the weights, on the devices. An update replaces the whole object."""

    ends: Params
    """The embedding, the last norm and the head."""
    layers: list[Params]

    @classmethod
    def of(cls, arrays: Mapping[tuple[int | None, str], Any]) -> Self:
        """Groups arrays that have the keys of `DecodePrograms.recipes`."""
        groups: dict[int | None, dict[str, Array]] = {}
        for (layer, param), array in arrays.items():
            groups.setdefault(layer, {})[param] = array
        ends = groups.pop(None)
        return cls(ends, [groups[layer] for layer in range(len(groups))])


class DecodePrograms:
    """The parts of a step, each jitted by itself, and `lower_step`, which makes them one program.

    A step is `copy_pages`, `forward`, `pick` to select the tokens that sample, and
    then `sample`.
    """

    def __init__(self, placement: Placement, attention: PagedAttention[Any]) -> None:
        self._config = config = attention.config
        self._placement = placement
        self._attention = attention
        self._decoder = CpuDecoder(config) if placement.on_cpu else Decoder(config)
        self._layers: dict[LayerKind, Layer] = {}
        self._as_tensors: set[str] = set()
        """The matrices that keep Hugging Face's orientation, as a CPU's projections do."""
        for kind in config.stacks:
            layer, turned = (
                cpu_layer(config, kind) if placement.on_cpu else (Layer(config, kind), ())
            )
            self._layers[kind] = layer
            self._as_tensors.update(turned)
        dtype, replicated = placement.dtype, placement.replicated
        devices, by_head = placement.mesh.shape[TENSOR], placement.sharding(*_CACHE_BY_HEAD)
        heads, head_size = attention.stored_heads(config.kv_heads // devices)
        shape = (attention.size.pages + 1, attention.size.page_size, 2 * heads * devices, head_size)
        self.cache = ShapeDtypeStruct(shape, dtype, sharding=by_head)
        """That of one layer with attention."""
        self._caches: list[Any] = [
            self._layer_states() if config.kind(layer).linear else self.cache
            for layer in range(config.layers)
        ]

        self._copy_pages = jax.jit(_copy_pages, donate_argnums=0, out_shardings=by_head)
        self._embed = jax.jit(
            lambda ends, tokens: bind(self._decoder, ends).embed(tokens, dtype),
            out_shardings=replicated,
        )
        self._apply_layer = {
            kind: jax.jit(
                self._layer_with_cache,
                static_argnums=0,
                donate_argnums=(2, 3),
                out_shardings=(replicated, shardings_of(self._caches[layers[0]]), replicated),
            )
            for kind, layers in config.stacks.items()
        }
        self.pick = jax.jit(lambda x, picks: x[picks], out_shardings=replicated)
        self.sample = jax.jit(self._sample, out_shardings=replicated)

    def _layer_states(self) -> LayerStates:
        sizes, by_head = self._config.linear, self._placement.sharding(*_BY_HEAD)
        assert sizes is not None
        heads = self._attention.size.states, sizes.key_heads
        matrices = (*heads, sizes.group, sizes.key_size, sizes.value_size)
        tails = (*heads, sizes.taps - 1, sizes.channels)
        return LayerStates(
            ShapeDtypeStruct(matrices, jnp.float32, sharding=by_head),
            ShapeDtypeStruct(tails, self._placement.dtype, sharding=by_head),
        )

    def empty_cache(self) -> list[LayerCache]:
        def zeros(like: ShapeDtypeStruct) -> Array:
            return jnp.zeros(like.shape, like.dtype, device=like.sharding)

        return [jax.tree.map(zeros, layer) for layer in self._caches]

    def copy_pages(self, cache: list[LayerCache], copies: Array) -> list[LayerCache]:
        """The old cache is used up."""
        return [c if isinstance(c, LayerStates) else self._copy_pages(c, copies) for c in cache]

    def recipes(self) -> dict[tuple[int | None, str], Recipe]:
        """How each array is made, by its layer (None for the ends) and its parameter's name."""
        placement = self._placement
        recipes: dict[tuple[int | None, str], Recipe] = {}
        for parameter in parameters(self._config).values():
            key, transposed = parameter.key, parameter.row.transposed
            shape = ShapeDtypeStruct(parameter.layer_shape, placement.dtype)
            target = placement.place({key: shape})[key]
            if key in self._as_tensors:
                target, transposed = placement.transposed(target), False
            for layer, name in zip(parameter.layers or [None], parameter.tensors, strict=True):
                recipes[layer, key] = Recipe((name,), target, transposed)
        return recipes

    def forward(
        self, weights: DeviceWeights, cache: list[LayerCache], inputs: LayerInputs
    ) -> tuple[Array, list[LayerCache], list[Array]]:
        """Returns the last layer's output, the new cache, and each router's choices.

        The old cache is used up.
        """
        x, written, routes = self._embed(weights.ends, inputs.tokens), [], []
        for index, (params, own) in enumerate(zip(weights.layers, cache, strict=True)):
            kind, windowed = self._config.kind(index), self._config.is_windowed(index)
            view = inputs.states if kind.linear else inputs.views[windowed]
            x, own, chosen = self._apply_layer[kind](
                kind, params, x, own, np.bool_(windowed), inputs.positions, inputs.slots, view
            )
            written.append(own)
            routes += [] if chosen is None else [chosen]
        return x, written, routes

    def lower_step(self, like: DecodeBatch) -> Lowered:
        """A whole step for batches of this one's size, as one program.

        It takes the weights, the cache and a packed batch. It returns a `StepOutput`, and the new
        cache in the old one's memory.
        """
        replicated = self._placement.replicated

        @functools.partial(
            jax.jit, donate_argnums=1, out_shardings=(replicated, shardings_of(self._caches))
        )
        def decode_step(
            weights: DeviceWeights, cache: list[LayerCache], packed: Array
        ) -> tuple[StepOutput, list[LayerCache]]:
            copies, inputs, draws = unpack(packed, like)
            x, cache, routes = self.forward(weights, self.copy_pages(cache, copies), inputs)
            tokens, logprobs = self.sample(weights.ends, self.pick(x, draws.picks), draws)
            return StepOutput(tokens, logprobs, jnp.stack(routes, 1) if routes else None), cache

        weights = DeviceWeights.of({key: recipe.target for key, recipe in self.recipes().items()})
        packed = ShapeDtypeStruct(pack(like).shape, np.int32, sharding=replicated)
        return self._placement.lower(decode_step, weights, self._caches, packed)

    def _layer_with_cache(
        self,
        kind: LayerKind,
        params: Params,
        x: Array,
        cache: LayerCache,
        windowed: Array,
        positions: Array,
        slots: Array,
        view: Any,
    ) -> tuple[Array, LayerCache, Array | None]:
        # XLA cannot partition a kernel, so each device is given its own heads, or its own units.
        on_each = functools.partial(jax.shard_map, mesh=self._placement.mesh, check_vma=False)
        whole = PartitionSpec()

        def attend(q: Array, k: Array, v: Array, window: Array | None) -> Array:
            """The view has the window already."""
            nonlocal cache
            mixed: Array
            mixed, cache = on_each(
                self._attention.write_and_attend,
                in_specs=(*[_BY_HEAD] * 3, _CACHE_BY_HEAD, whole, whole),
                out_specs=(_BY_HEAD, _CACHE_BY_HEAD),
            )(q, k, v, cache, slots, view)
            return mixed

        def recur(*inputs: Array) -> Array:
            nonlocal cache
            assert self._config.linear is not None
            mixed: Array
            mixed, cache = on_each(
                functools.partial(recur_from_states, sizes=self._config.linear),
                in_specs=(*[_BY_HEAD] * 5, whole),
                out_specs=_BY_HEAD,
            )(*inputs, cache, view)
            return mixed

        mix = on_each(_mix_own_units, in_specs=(*[whole] * 3, _EXPERTS_BY_UNIT), out_specs=whole)
        with self._placement.exact():
            layer = bind(self._layers[kind], params)
            x, chosen = layer(x, positions, windowed, Operators(attend, recur, mix))
        stored = RouteFormat.of(self._config)
        return x, cache, chosen.astype(stored.dtype) if stored and chosen is not None else None

    def _sample(self, ends: Params, hidden: Array, draws: Draws) -> tuple[Array, Array]:
        with self._placement.exact():
            logits = bind(self._decoder, ends).logits(hidden[: len(draws.temperatures)])
        # Told only that the logits end up whole, XLA gathers the head instead, at every step.
        is_split = self._config.vocabulary % self._placement.mesh.shape[TENSOR] == 0
        logits = self._placement.gather(logits, [None, TENSOR if is_split else None], [])
        return sample(logits, draws)


def _copy_pages(cache: Array, copies: Array) -> Array:
    return cache.at[copies[:, 1]].set(cache[copies[:, 0]])


def _mix_own_units(x: Array, routes: Array, gates: Array, weights: ExpertWeights) -> Array:
    summed: Array = jax.lax.psum(mix_experts(x, routes, gates, weights), TENSOR)
    return summed

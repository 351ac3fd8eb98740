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

from tunix_common.errors import InputError
from tunix_common.models.config import LayerKind
from tunix_common.models.decoder import Decoder, Layer, Operators, Params, bind
from tunix_common.models.parameters import parameters
from tunix_common.models.placement import TENSOR, Placement
from tunix_sampler.engines.assembly import Recipe
from tunix_sampler.engines.embedded.attention.base import PagedAttention
from tunix_sampler.engines.embedded.batch import DecodeBatch, Draws, LayerInputs, pack, unpack
from tunix_sampler.engines.embedded.cpu_decoder import CpuDecoder, cpu_layer
from tunix_sampler.engines.embedded.sampling import sample

_BY_HEAD = PartitionSpec(None, TENSOR)
_CACHE_BY_HEAD = PartitionSpec(None, None, TENSOR)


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

    A step is `copy_pages` for each layer, `forward`, `pick` to select the tokens that sample, and
    then `sample`.
    """

    def __init__(self, placement: Placement, attention: PagedAttention[Any]) -> None:
        self._config = config = attention.config
        self._placement = placement
        self._attention = attention
        if config.linear:
            raise InputError("sampler.engine: `jax` cannot sample from linear attention.")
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
        """One layer's."""

        self.empty_cache = jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=by_head)
        self.copy_pages = jax.jit(_copy_pages, donate_argnums=0, out_shardings=by_head)
        self._embed = jax.jit(
            lambda ends, tokens: bind(self._decoder, ends).embed(tokens, dtype),
            out_shardings=replicated,
        )
        self._apply_layer = jax.jit(
            self._layer_with_cache,
            static_argnums=0,
            donate_argnums=(2, 3),
            out_shardings=(replicated, by_head),
        )
        self.pick = jax.jit(lambda x, picks: x[picks], out_shardings=replicated)
        self.sample = jax.jit(self._sample, out_shardings=replicated)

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
        self, weights: DeviceWeights, cache: list[Array], inputs: LayerInputs
    ) -> tuple[Array, list[Array]]:
        """Returns the last layer's output and the new cache. The old one is used up."""
        x, written = self._embed(weights.ends, inputs.tokens), []
        for index, (params, pages) in enumerate(zip(weights.layers, cache, strict=True)):
            windowed = self._config.is_windowed(index)
            kind, view = self._config.kind(index), inputs.views[windowed]
            x, pages = self._apply_layer(
                kind, params, x, pages, np.bool_(windowed), inputs.positions, inputs.slots, view
            )
            written.append(pages)
        return x, written

    def lower_step(self, like: DecodeBatch) -> Lowered:
        """A whole step for batches of this one's size, as one program.

        It takes the weights, the cache and a packed batch. It returns each draw's token and
        logprob, and the new cache in the old one's memory.
        """
        replicated, layers = self._placement.replicated, self._config.layers

        @functools.partial(
            jax.jit, donate_argnums=1, out_shardings=(replicated, self.cache.sharding)
        )
        def decode_step(
            weights: DeviceWeights, cache: list[Array], packed: Array
        ) -> tuple[tuple[Array, Array], list[Array]]:
            copies, inputs, draws = unpack(packed, like)
            cache = [self.copy_pages(pages, copies) for pages in cache]
            x, cache = self.forward(weights, cache, inputs)
            return self.sample(weights.ends, self.pick(x, draws.picks), draws), cache

        weights = DeviceWeights.of({key: recipe.target for key, recipe in self.recipes().items()})
        packed = ShapeDtypeStruct(pack(like).shape, np.int32, sharding=replicated)
        return self._placement.lower(decode_step, weights, [self.cache] * layers, packed)

    def _layer_with_cache(
        self,
        kind: LayerKind,
        params: Params,
        x: Array,
        cache: Array,
        windowed: Array,
        positions: Array,
        slots: Array,
        view: Any,
    ) -> tuple[Array, Array]:
        # XLA cannot partition a kernel, so each device is given its own heads.
        on_own_heads = jax.shard_map(
            self._attention.write_and_attend,
            mesh=self._placement.mesh,
            in_specs=(*[_BY_HEAD] * 3, _CACHE_BY_HEAD, PartitionSpec(), PartitionSpec()),
            out_specs=(_BY_HEAD, _CACHE_BY_HEAD),
            check_vma=False,
        )

        def attend(q: Array, k: Array, v: Array, window: Array | None) -> Array:
            """The view has the window already."""
            nonlocal cache
            mixed: Array
            mixed, cache = on_own_heads(q, k, v, cache, slots, view)
            return mixed

        with self._placement.exact():
            x, _ = bind(self._layers[kind], params)(x, positions, windowed, Operators(attend))
        return x, cache

    def _sample(self, ends: Params, hidden: Array, draws: Draws) -> tuple[Array, Array]:
        with self._placement.exact():
            logits = bind(self._decoder, ends).logits(hidden[: len(draws.temperatures)])
        # Told only that the logits end up whole, XLA gathers the head instead, at every step.
        is_split = self._config.vocabulary % self._placement.mesh.shape[TENSOR] == 0
        logits = self._placement.gather(logits, [None, TENSOR if is_split else None], [])
        return sample(logits, draws)


def _copy_pages(cache: Array, copies: Array) -> Array:
    return cache.at[copies[:, 1]].set(cache[copies[:, 0]])

"""The programs that make up a decode step. They hold no array, so they compile for any devices.

One layer is compiled and then called for each layer in turn. That compiles as quickly as a scan,
and unlike a scan it does not copy each layer's weights out of a stack at every decode step.
Weights and the cache are split between the devices by head, and activations are replicated.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Decoder, Layer, Params, bind, shapes_of
from tunix_common.models.placement import TENSOR, Placement, shardings_of
from tunix_common.models.tensors import LAYERS, tensor_names
from tunix_sampler.engines.assembly import Recipe
from tunix_sampler.engines.embedded.attention import Tiles, attend_to_cache
from tunix_sampler.engines.embedded.cpu_decoder import CpuDecoder, cpu_layer
from tunix_sampler.engines.embedded.sampling import sample

Cache = tuple[Array, Array]
"""One layer's keys and values, each [kv_heads, slots, head_size]."""


class DecodePrograms:
    """The jitted functions of a step, and the shapes and shardings of their arguments.

    `Runner` calls `embed`, then `apply_layer` for each layer, then `pick` to select the positions
    that sample, and then `sample`.
    """

    def __init__(self, config: ModelConfig, placement: Placement, cache_tokens: int) -> None:
        self._config = config
        self._placement = placement
        self._decoder, self._layer = (
            (Decoder(config), Layer(config))
            if placement.on_tpu
            else (CpuDecoder(config), cpu_layer(config))
        )
        dtype, replicated = placement.dtype, placement.replicated

        ends = {p: s for p, s in shapes_of(self._decoder).items() if not p.startswith(LAYERS)}
        self.ends = placement.place(ends, dtype)
        """The embedding, the last norm and the head."""
        self.layer = placement.place(shapes_of(Layer(config)), dtype)
        """A layer as a TPU holds it. A CPU keeps Hugging Face's orientation."""
        # Padding writes to the extra slot.
        shape = (config.kv_heads, cache_tokens + 1, config.head_size)
        self.cache = (jax.ShapeDtypeStruct(shape, dtype, sharding=placement.sharding(TENSOR)),) * 2

        self.empty_cache = jax.jit(
            lambda: jax.tree.map(jnp.zeros_like, self.cache), out_shardings=shardings_of(self.cache)
        )
        self.embed = jax.jit(
            lambda ends, tokens: bind(self._decoder, ends).embed(tokens, dtype),
            out_shardings=replicated,
        )
        self.apply_layer = jax.jit(
            self._apply_layer,
            donate_argnums=(1, 2),
            out_shardings=(replicated, shardings_of(self.cache)),
        )
        self.pick = jax.jit(lambda x, picks: x[picks], out_shardings=replicated)
        self.sample = jax.jit(self._sample, out_shardings=replicated)

    def recipes(self) -> dict[tuple[int | None, str], Recipe]:
        """How each array is made, by its layer (None for the ends) and its parameter's name."""
        placement = self._placement
        recipes: dict[tuple[int | None, str], Recipe] = {
            (None, param): Recipe(tuple(tensor_names(param, self._config)), shape, transposed=False)
            for param, shape in self.ends.items()
        }
        for param, shape in self.layer.items():
            target = shape if placement.on_tpu else placement.transposed(shape)
            for layer, name in enumerate(tensor_names(LAYERS + param, self._config)):
                recipes[layer, param] = Recipe((name,), target, transposed=placement.on_tpu)
        return recipes

    def _apply_layer(
        self,
        params: Params,
        x: Array,
        cache: Cache,
        windowed: Array,
        positions: Array,
        slots: Array,
        tiles: Tiles,
    ) -> tuple[Array, Cache]:
        keys, values = cache

        def attend(q: Array, k: Array, v: Array, window: Array | None) -> Array:
            nonlocal keys, values
            keys = keys.at[:, slots].set(k.swapaxes(0, 1))
            values = values.at[:, slots].set(v.swapaxes(0, 1))
            return attend_to_cache(q, keys, values, tiles, window, self._config.attention_cap)

        with self._placement.exact():
            return bind(self._layer, params)(x, positions, windowed, attend), (keys, values)

    def _sample(
        self, ends: Params, hidden: Array, temperatures: Array, *draws: Any
    ) -> tuple[Array, Array]:
        with self._placement.exact():
            logits = bind(self._decoder, ends).logits(hidden[: len(temperatures)])
        return sample(self._placement.constrain(logits), temperatures, *draws)

"""The decoder, in Flax NNX. Its modules carry the names of Hugging Face's tensors.

It is built from the table in `parameters.py`, with shapes in place of arrays, and `bind` fills it
from a flat dict of parameters. A layer is a mixer (`mixers.py`) and a feed-forward block
(`feed_forward.py`). The caller supplies what differs between trainer and sampler (`Operators`).
"""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from tunix_common.models.blocks import Activation, RMSNorm, Weight, kept, product, soft_cap, within
from tunix_common.models.config import LayerKind, ModelConfig
from tunix_common.models.delta_rule import Recur
from tunix_common.models.experts import MixExperts, mix_experts
from tunix_common.models.feed_forward import MLP, ROUTES, Mixture
from tunix_common.models.mixers import Attend, Attention, GatedDeltaNet
from tunix_common.models.parameters import end_shapes, layer_shapes, stack_name
from tunix_common.models.tree_recurrence import tree_recurrence

__all__ = [
    "Activation",
    "Attend",
    "Decoder",
    "Layer",
    "Operators",
    "Params",
    "TokenSplit",
    "bind",
    "kept",
    "product",
    "shapes_of",
    "soft_cap",
]

Params = dict[str, Array]
M = TypeVar("M", bound=nnx.Module)


class Operators(NamedTuple):
    """The parts of a layer that depend on where the earlier tokens are, or on the mesh."""

    attend: Attend
    recur: Recur | None = None
    """For linear attention. By default it runs along the trees that the positions describe."""
    mix_experts: MixExperts = mix_experts


class TokenSplit(NamedTuple):
    """Moves activations, [rows, tokens, width], on a mesh whose tensor axis shares out a row.

    Between blocks its devices each have some of the row's tokens, which divides what is kept for the
    backward pass. Inside attention or the MLP each has all tokens, and some heads or units.
    """

    gather: Callable[[Array], Array] = lambda x: x
    """For a block's input."""
    scatter: Callable[[Array], Array] = lambda x: x
    """For a block's output."""
    between: Callable[[Array], Array] = lambda x: x
    """For what one layer hands to the next."""
    embedded: Callable[[Array], Array] = lambda x: x
    """For the embedding's output, before `between`."""


_UNSPLIT = TokenSplit()


class Layer(nnx.Module):
    """One pre-norm block. Gemma's also normalizes the output of each half."""

    def __init__(self, config: ModelConfig, kind: LayerKind) -> None:
        self.config, self.kind = config, kind
        shapes = layer_shapes(config, kind)

        def norm(name: str) -> RMSNorm:
            return RMSNorm(within(shapes, name), config.norm_epsilon, config.norm_offset)

        self.input_layernorm = norm("input_layernorm")
        self.post_attention_layernorm = norm("post_attention_layernorm")
        if config.output_norms:
            self.pre_feedforward_layernorm = norm("pre_feedforward_layernorm")
            self.post_feedforward_layernorm = norm("post_feedforward_layernorm")
        if kind.linear and config.linear:
            own = within(shapes, "linear_attn")
            self.linear_attn = GatedDeltaNet(config.linear, config.norm_epsilon, own)
        else:
            self.self_attn = Attention(config, within(shapes, "self_attn"))
        self.mlp: MLP | Mixture
        if kind.routed and config.experts:
            self.mlp = Mixture(config.experts, within(shapes, "mlp"))
        else:
            self.mlp = MLP(within(shapes, "mlp"), config.gelu)

    def __call__(
        self,
        x: Array,
        positions: Array,
        windowed: Array,
        operators: Operators,
        routes: Array | None = None,
        split: TokenSplit = _UNSPLIT,
    ) -> tuple[Array, Array | None]:
        """Returns the output, and the router's choice if there is one (see `Mixture`).

        `windowed` is data, so that layers with and without a window are one compiled program.
        """

        def output(y: Array) -> Array:
            return kept(split.scatter(y), Activation.BLOCK_OUTPUT)

        normed = split.gather(self.input_layernorm(x))
        mixed = output(self._mix(normed, positions, windowed, operators))
        if self.config.output_norms:
            x = x + self.post_attention_layernorm(mixed)
            normed = split.gather(self.pre_feedforward_layernorm(x))
            fed, chosen = self._feed(normed, routes, operators)
            return x + self.post_feedforward_layernorm(output(fed)), chosen
        x = x + mixed
        fed, chosen = self._feed(split.gather(self.post_attention_layernorm(x)), routes, operators)
        return x + output(fed), chosen

    def _mix(self, x: Array, positions: Array, windowed: Array, operators: Operators) -> Array:
        if not self.kind.linear:
            return self.self_attn(x, positions, windowed, operators.attend)
        along_trees = functools.partial(tree_recurrence, positions, sizes=self.linear_attn.sizes)
        return self.linear_attn(x, operators.recur or along_trees)

    def _feed(
        self, x: Array, routes: Array | None, operators: Operators
    ) -> tuple[Array, Array | None]:
        if isinstance(self.mlp, Mixture):
            return self.mlp(x, routes, operators.mix_experts)
        return self.mlp(x), None


class Decoder(nnx.Module):
    """The whole language model, for every supported family.

    Calling it gives hidden states. `logits` is a separate call, so that a caller can apply the
    output head to only the positions that it needs.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        shapes = end_shapes(config)
        self.embed_tokens = Weight(within(shapes, "embed_tokens"))
        self.norm = RMSNorm(within(shapes, "norm"), config.norm_epsilon, config.norm_offset)
        self.lm_head = None if config.tied_head else Weight(within(shapes, "lm_head"))
        # For each kind, one Layer whose parameters have a leading axis, so a scan compiles it once.
        for kind, layers in config.stacks.items():
            setattr(self, stack_name(kind), _stacked(Layer(config, kind), len(layers)))

    def embed(self, tokens: Array, dtype: DTypeLike) -> Array:
        return self.embed_tokens.weight[...][tokens].astype(dtype) * self.config.embedding_scale

    def __call__(self, tokens: Array, positions: Array, attend: Attend, **options: Any) -> Array:
        """`forward`, for a caller that supplies only attention and needs no routes."""
        return self.forward(tokens, positions, Operators(attend), **options)[0]

    def forward(
        self,
        tokens: Array,
        positions: Array,
        operators: Operators,
        *,
        routes: Array | None = None,
        dtype: DTypeLike = jnp.float32,
        split: TokenSplit = _UNSPLIT,
        keep: Collection[Activation] = tuple(Activation),
    ) -> tuple[Array, Array | None]:
        """Returns the last layer's output, [..., tokens, width], and the routers' own choices.

        Those are [..., tokens, layers with experts, experts per token], or None without experts.
        `routes` of that shape are used in their place, except where they are negative.

        The backward pass is left each layer's input and the activations in `keep`. It computes the
        others again.
        """

        def apply(x: Array, own: tuple[Layer, Array, Array | None]) -> tuple[Array, Array | None]:
            layer, windowed, given = own
            x, chosen = layer(split.between(x), positions, windowed, operators, given, split)
            return split.between(x), chosen

        policy = jax.checkpoint_policies.save_only_these_names(*keep, ROUTES)
        body = jax.checkpoint(apply, prevent_cse=False, policy=policy)

        def period(x: Array, runs: list[Any]) -> tuple[Array, list[Array]]:
            choices = []
            for run in runs:
                x, chosen = jax.lax.scan(body, x, run)
                choices += [] if chosen is None else [chosen]
            return x, choices

        x, runs = split.between(split.embedded(self.embed(tokens, dtype))), _runs(self.config)
        inputs = [self._inputs_of(run, routes) for run in runs]
        x, choices = period(x, inputs) if runs[0].ndim == 1 else jax.lax.scan(period, x, inputs)
        if not choices:
            return x, None
        chosen = jnp.concatenate(choices, axis=runs[0].ndim - 1)
        return x, jnp.moveaxis(chosen.reshape(-1, *chosen.shape[runs[0].ndim :]), 0, -2)

    def _inputs_of(self, run: np.ndarray, routes: Array | None) -> tuple[Layer, Any, Array | None]:
        """The parameters, windows and routes of these layers, with `run`'s axes in front."""
        config = self.config
        kind = config.kind(run.flat[0])
        places = np.searchsorted(config.stacks[kind], run)
        layers = jax.tree.map(lambda stack: _take(stack, places), getattr(self, stack_name(kind)))
        given = None
        if routes is not None and kind.routed:
            given = _take(jnp.moveaxis(routes, -2, 0), np.searchsorted(config.routed_layers, run))
        return layers, np.vectorize(config.is_windowed)(run), given

    @property
    def head(self) -> Array:
        """The output projection's matrix, [vocabulary, width]."""
        return (self.embed_tokens if self.lm_head is None else self.lm_head).weight[...]

    def logits(self, x: Array) -> Array:
        """In float32: bfloat16 would round a logit of 20 to the nearest eighth."""
        logits = self.project(self.norm(x), self.head.astype(x.dtype))
        return soft_cap(logits, self.config.logit_cap)

    def project(self, x: Array, head: Array) -> Array:
        return product("...d,vd->...v", x, head, jnp.float32)


def _runs(config: ModelConfig) -> list[np.ndarray]:
    """The layers' numbers, in runs of one kind. If the kinds repeat, a run is [periods, layers].

    Qwen3.5 repeats three linear layers and one with attention, so it has two runs at any depth.
    """
    kinds = [config.kind(layer) for layer in range(config.layers)]
    period = next(n for n in range(1, len(kinds) + 1) if kinds == kinds[:n] * (len(kinds) // n))
    numbers: np.ndarray = np.arange(len(kinds))
    if 1 < period < len(kinds):
        numbers = numbers.reshape(-1, period)
    lengths = [len(list(run)) for _, run in itertools.groupby(kinds[: numbers.shape[-1]])]
    return np.split(numbers, np.cumsum(lengths)[:-1], axis=-1)


def _take(stack: Array, places: np.ndarray) -> Array:
    """`stack[places]` for rising places. If they are the whole stack, nothing is copied."""
    if places.size == len(stack):
        return stack.reshape(*places.shape, *stack.shape[1:])
    return stack[places]


def _stacked(layer: Layer, count: int) -> Layer:
    return jax.tree.map(lambda one: one.update(shape=(count, *one.shape)), layer)


def shapes_of(module: nnx.Module) -> dict[str, Any]:
    """The shape and type of each of the module's parameters, by name."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(module)}


def bind(module: M, params: Mapping[str, Array]) -> M:
    """A copy of the module that holds these parameters. Any that are not given stay shapes."""
    return jax.tree.map_with_path(lambda path, shape: params.get(_name(path), shape), module)


def _name(path: tuple[Any, ...]) -> str:
    # The last key is that of the Param's value.
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")

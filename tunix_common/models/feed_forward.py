"""The kinds of feed-forward block, which is the half of a layer that works on each token alone."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from tunix_common.models.blocks import Activation, Linear, Shapes, Weight, kept, product, within
from tunix_common.models.config import Experts
from tunix_common.models.experts import ExpertWeights, MixExperts

ROUTES = "routes"
"""Names the routers' choices, which are always saved for the backward pass. Computed again, they
could round differently, and send a gradient to an expert that the forward pass did not use."""


class MLP(nnx.Module):
    """The gated feed-forward block: SwiGLU, or GeGLU for Gemma."""

    def __init__(self, shapes: Shapes, gelu: bool = False) -> None:
        self.gelu = gelu
        self.gate_proj = Linear(within(shapes, "gate_proj"))
        self.up_proj = Linear(within(shapes, "up_proj"))
        self.down_proj = Linear(within(shapes, "down_proj"))

    def __call__(self, x: Array) -> Array:
        activation = jax.nn.gelu if self.gelu else jax.nn.silu
        gate, up = kept(self.gate_proj(x), Activation.GATE), kept(self.up_proj(x), Activation.UP)
        return self.down_proj(activation(gate) * up)


class StackedExperts(nnx.Module):
    """The matrices of a layer's experts, each [experts, inputs, outputs]."""

    def __init__(self, shapes: Shapes) -> None:
        self.gate_proj = Weight(within(shapes, "gate_proj"))
        self.up_proj = Weight(within(shapes, "up_proj"))
        self.down_proj = Weight(within(shapes, "down_proj"))


class Mixture(nnx.Module):
    """A router, the experts that it chooses from, and perhaps a shared expert for every token."""

    def __init__(self, sizes: Experts, shapes: Shapes) -> None:
        self.sizes = sizes
        self.gate = Weight(within(shapes, "gate"))
        self.experts = StackedExperts(within(shapes, "experts"))
        if sizes.shared_width:
            self.shared_expert = MLP(within(shapes, "shared_expert"))
            self.shared_expert_gate = Linear(within(shapes, "shared_expert_gate"))

    def __call__(self, x: Array, routes: Array | None, mix: MixExperts) -> tuple[Array, Array]:
        """Returns the output, and the router's own choice of experts, [..., tokens, per_token].

        Given `routes` of that shape, it uses those instead, except for tokens whose routes are
        negative. Either way the experts are weighed by this router, which so gets a gradient.
        """
        # In float32: bfloat16 would tie many experts.
        logits = product("...i,io->...o", x, self.gate.read(x.dtype), jnp.float32)
        chosen = _largest(jax.lax.stop_gradient(logits), self.sizes.per_token)
        used = chosen = checkpoint_name(chosen, ROUTES)
        if routes is not None:
            used = jnp.where(routes < 0, chosen, routes.astype(chosen.dtype))
        experts = self.experts
        matrices = (
            m.read(x.dtype) for m in (experts.gate_proj, experts.up_proj, experts.down_proj)
        )
        y = mix(x, used, self._gates(logits, used), ExpertWeights(*matrices))
        if self.sizes.shared_width:
            y = y + jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)
        return y, chosen

    def _gates(self, logits: Array, routes: Array) -> Array:
        # A mask and not a gather, whose gradient would be a scatter.
        is_routed = routes[..., None] == jnp.arange(self.sizes.count)
        picked = jnp.sum(jnp.where(is_routed, logits[..., None, :], 0), -1)
        among = picked if self.sizes.normalized else logits
        return jnp.exp(picked - jax.nn.logsumexp(among, -1, keepdims=True))


def _largest(logits: Array, count: int) -> Array:
    """The indices that `top_k` gives. On a mesh, XLA would gather every device's tokens for that."""
    found = []
    for _ in range(count):
        found.append(jnp.argmax(logits, -1, keepdims=True))
        logits = jnp.where(jnp.arange(logits.shape[-1]) == found[-1], -jnp.inf, logits)
    return jnp.concatenate(found, -1)

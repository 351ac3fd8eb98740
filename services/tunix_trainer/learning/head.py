"""The output head and its softmax, at the distinct sources of a batch, a chunk at a time.

A row's logits would take gigabytes, so one chunk of them exists at a time, and the backward pass
computes each again. The head is the model's largest matrix, so it crosses the interconnect only
twice: it is gathered before the first chunk, and its gradient is reduced after the last. Autodiff
would reduce it in every chunk, which is why the backward loop is written out.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from tunix_common.models.decoder import product, soft_cap
from tunix_common.models.placement import FSDP, ROWS, TENSOR, Placement
from tunix_trainer.learning.batches import Batch

T = TypeVar("T")
# Each chunk reads the head and adds to its gradient, so only long ones spend their time multiplying.
_CPU_CHUNK, ACCELERATOR_CHUNK = 512, 1024
# A CPU cuts the last chunk down to a multiple of this.
_CPU_GRAIN = 128


@dataclass(frozen=True)
class OutputHead:
    """Turns normalized hidden states into the logprobs of a batch's targets."""

    placement: Placement
    temperature: float
    cap: float | None
    entropy_gradient: bool = False
    """Whether the entropy has one. It costs the backward pass another pass over each chunk."""

    def score(
        self, weight: Array, hidden: Array, batch: Batch, keep_logits: bool
    ) -> tuple[Array, Array]:
        """Returns each target's logprob and the entropy at its source, both [rows, targets].

        With `keep_logits`, rows of one chunk save their logits for the backward pass.
        """
        length = batch.sources.shape[1]
        size = self._chunk_size(length)
        sources = _pick(hidden, jnp.pad(batch.sources, [(0, 0), (0, -length % size)]))
        if keep_logits and length == size:
            logprobs, entropy = self._scores(self._gathered(weight), sources, batch)
        else:
            logprobs, entropy = _recomputing(self, weight, sources, batch)
        return logprobs, entropy

    def _chunk_size(self, length: int) -> int:
        return min(length, _CPU_CHUNK if self.placement.on_cpu else ACCELERATOR_CHUNK)

    def _over_chunks(self, visit: Callable[[int, Array, T], T], sums: T, batch: Batch) -> T:
        """Passes `sums` through `visit(count, start, sums)`, for each chunk that has a source."""
        length = batch.sources.shape[1]
        size = self._chunk_size(length)
        grain = _CPU_GRAIN if self.placement.on_cpu else size
        branches: list[Callable[[Array, T], T]] = [lambda start, sums: sums]
        branches += [
            functools.partial(visit, count) for count in [*range(grain, size, grain), size]
        ]

        def chunk(sums: T, start: Array) -> tuple[T, None]:
            # The shortest branch that covers the sources from `start` on. -(-a // b) rounds up.
            branch = -((start - batch.source_count) // grain)
            return jax.lax.switch(branch, branches, start, sums), None

        return jax.lax.scan(chunk, sums, jnp.arange(0, length, size))[0]

    def _gathered(self, weight: Array) -> Array:
        """The head in the precision of the computation, split only by vocabulary."""
        return self.placement.gather(weight.astype(self.placement.dtype), (TENSOR, FSDP), (TENSOR,))

    def _logits(self, head: Array, chunk: Array) -> Array:
        logits = product("...d,vd->...v", chunk, head, jnp.float32)
        return self.placement.constrain(logits, ROWS, None, TENSOR)

    def _at_targets(self, logits: Array, start: Array, batch: Batch) -> Array:
        """[2, rows, targets]: the logprob and entropy of this chunk's targets, and 0 for others."""
        logprobs = jax.nn.log_softmax(soft_cap(logits, self.cap) / self.temperature)
        entropy = -jnp.sum(jnp.exp(logprobs) * logprobs, -1)
        if not self.entropy_gradient:
            entropy = jax.lax.stop_gradient(entropy)
        places = jnp.clip(batch.places - start, 0, logits.shape[1] - 1)
        found = jnp.stack([_pick(logprobs, places, batch.targets), _pick(entropy, places)])
        return jnp.where(places == batch.places - start, found, 0)

    def _scores(self, head: Array, sources: Array, batch: Batch) -> Array:
        def visit(count: int, start: Array, found: Array) -> Array:
            chunk = jax.lax.dynamic_slice_in_dim(sources, start, count, axis=1)
            return found + self._at_targets(self._logits(head, chunk), start, batch)

        return self._over_chunks(visit, jnp.zeros((2, *batch.targets.shape)), batch)

    def _forward(self, weight: Array, sources: Array, batch: Batch) -> tuple[Array, Any]:
        head = self._gathered(weight)
        return self._scores(head, sources, batch), (weight, head, sources, batch)

    def _backward(self, residuals: Any, d_found: Array) -> tuple[Array, Array, None]:
        weight, head, sources, batch = residuals

        def visit(count: int, start: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            d_heads, d_sources = sums
            chunk = jax.lax.dynamic_slice_in_dim(sources, start, count, axis=1)
            logits = self._logits(head, chunk)
            _, backward = jax.vjp(lambda logits: self._at_targets(logits, start, batch), logits)
            d_logits = backward(d_found)[0].astype(head.dtype)
            d_chunk = product("...v,vd->...d", d_logits, head, jnp.float32).astype(chunk.dtype)
            return (
                self.placement.constrain(d_heads + _by_row(d_logits, chunk), ROWS, TENSOR),
                jax.lax.dynamic_update_slice_in_dim(d_sources, d_chunk, start, axis=1),
            )

        # Each row has a sum of its own, in float32, on its own devices.
        d_heads = self.placement.constrain(jnp.zeros((len(sources), *head.shape)), ROWS, TENSOR)
        d_heads, d_sources = self._over_chunks(visit, (d_heads, jnp.zeros_like(sources)), batch)
        return d_heads.sum(0).astype(weight.dtype), d_sources, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recomputing(head: OutputHead, weight: Array, sources: Array, batch: Batch) -> Array:
    return head._forward(weight, sources, batch)[0]


_recomputing.defvjp(OutputHead._forward, OutputHead._backward)


def _by_row(d_logits: Array, chunk: Array) -> Array:
    """[rows, vocabulary, width]: each row's part of the head's gradient."""
    one = functools.partial(jnp.einsum, "cv,cd->vd", preferred_element_type=jnp.float32)
    # XLA's CPU backend is slower with a batch axis, even one of size 1.
    return one(d_logits[0], chunk[0])[None] if len(chunk) == 1 else jax.vmap(one)(d_logits, chunk)


def _pick(table: Array, *indices: Array) -> Array:
    """Indexes each row on its own. Written so, it tells XLA that no row needs another's device."""
    return jax.vmap(lambda row, *own: row[own])(table, *indices)

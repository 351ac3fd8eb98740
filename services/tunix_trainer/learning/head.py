"""The output head and its softmax, at the distinct sources of a batch, a chunk at a time.

A row's logits would take gigabytes, so one chunk of them exists at a time, and the backward pass
computes each again. The head is the model's largest matrix, so it crosses the interconnect only
twice: it is gathered before the first chunk, and its gradient is reduced after the last. Autodiff
would reduce it in every chunk, which is why the backward loop is written out.

The devices of the `context` axis each take a part of every chunk, so they have equal work wherever in
the row the sources are.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from tunix_common.models.blocks import product, repeat, soft_cap
from tunix_common.models.placement import CONTEXT, ROWS, TENSOR, WIDTH, Placement
from tunix_trainer.learning.batches import Batch

T = TypeVar("T")
# Each chunk reads the head and adds to its gradient, so only long ones spend their time multiplying.
_CPU_CHUNK, ACCELERATOR_CHUNK = 512, 1024
# A CPU cuts the last chunk down to a multiple of this.
_CPU_GRAIN = 128
Scores = tuple[Array, Array]
"""Logprobs, and entropies."""


class _Softmax(NamedTuple):
    """Of one chunk. A token's logprob is its `scaled` logit less its source's `log_total`."""

    scaled: Array  # [rows, sources, vocabulary]
    log_total: Array  # [rows, sources]
    entropy: Array  # [rows, sources]


class _Targets(NamedTuple):
    """Some targets of one chunk. Each field is [rows, targets]."""

    numbers: Array
    """Their places among the row's targets."""
    places: Array
    """Their sources' places in the chunk."""
    tokens: Array
    is_own: Array
    """False for those that only fill the arrays up."""

    def add(self, table: Array, values: Array, *indices: Array) -> Array:
        """Adds each target's value to what `_pick` would read."""
        add = jax.vmap(lambda row, more, *own: row.at[own].add(more))
        return add(table, jnp.where(self.is_own, values, 0), *indices)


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
            return self._of_one_chunk(self._gathered(weight), sources, batch)
        return _recomputing(self, weight, sources, batch)

    def _chunk_size(self, length: int) -> int:
        each = _CPU_CHUNK if self.placement.on_cpu else ACCELERATOR_CHUNK
        return min(length, each * self.placement.size(CONTEXT))

    def _over_chunks(self, visit: Callable[[int, Array, T], T], sums: T, batch: Batch) -> T:
        """Passes `sums` through `visit(count, start, sums)`, for each chunk that has a source."""
        length = batch.sources.shape[1]
        size = self._chunk_size(length)
        grain = _CPU_GRAIN * self.placement.size(CONTEXT) if self.placement.on_cpu else size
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
        return self.placement.gather(
            weight.astype(self.placement.dtype), (TENSOR, WIDTH), (TENSOR,)
        )

    def _chunk(self, sources: Array, start: Array, count: int) -> Array:
        chunk = jax.lax.dynamic_slice_in_dim(sources, start, count, axis=1)
        # Asked for the second split alone, XLA gathers every row's sources to cut the chunk from.
        return self.placement.constrain(self.placement.constrain(chunk, ROWS), ROWS, CONTEXT)

    def _logits(self, head: Array, chunk: Array) -> Array:
        logits = product("...d,vd->...v", chunk, head, jnp.float32)
        return self.placement.constrain(logits, ROWS, CONTEXT, TENSOR)

    def _scaled(self, logits: Array) -> Array:
        return soft_cap(logits, self.cap) / self.temperature

    def _softmax(self, logits: Array) -> _Softmax:
        scaled = self._scaled(logits)
        log_total = jax.nn.logsumexp(scaled, -1)
        logprobs = scaled - log_total[..., None]
        entropy = -jnp.sum(jnp.exp(logprobs) * logprobs, -1)
        if not self.entropy_gradient:
            entropy = jax.lax.stop_gradient(entropy)
        return _Softmax(scaled, log_total, entropy)

    def _read(self, logits: Array, softmax: _Softmax, places: Array, tokens: Array) -> Scores:
        # From the logits, which are in memory, so that no second array of their size has to be.
        scaled = self._scaled(_pick(logits, places, tokens))
        return scaled - _pick(softmax.log_total, places), _pick(softmax.entropy, places)

    def _of_one_chunk(self, head: Array, sources: Array, batch: Batch) -> Scores:
        def visit(count: int, start: Array, _: Scores) -> Scores:
            logits = self._logits(head, self._chunk(sources, start, count))
            return self._read(logits, self._softmax(logits), batch.places, batch.targets)

        return self._over_chunks(visit, _no_scores(batch), batch)

    def _over_targets(
        self, visit: Callable[[_Targets, T], T], sums: T, start: Array, batch: Batch, order: Array
    ) -> T:
        """Passes `sums` through `visit`, with the targets of the chunk at `start`, some at a time.

        `order` sorts the targets by source. To look at them all in each chunk would be quadratic.
        """
        length, room = batch.sources.shape[1], batch.targets.shape[1]
        size = self._chunk_size(length)
        at_once = -(-room * size // length)
        first, end = (jnp.sum(batch.places < n, 1, keepdims=True) for n in (start, start + size))

        def turn(number: Array, sums: T) -> T:
            ranks = first + number * at_once + jnp.arange(at_once)
            numbers, is_own = _pick(order, jnp.minimum(ranks, room - 1)), ranks < end
            places = jnp.where(is_own, _pick(batch.places, numbers) - start, 0)
            return visit(_Targets(numbers, places, _pick(batch.targets, numbers), is_own), sums)

        # On average two at most, though all padding falls to the first chunk.
        return repeat(-(-(end - first).max() // at_once), turn, sums, usually=2)

    def _forward(self, weight: Array, sources: Array, batch: Batch) -> tuple[Scores, Any]:
        head, order = self._gathered(weight), jnp.argsort(batch.places)

        def visit(count: int, start: Array, found: Scores) -> Scores:
            logits = self._logits(head, self._chunk(sources, start, count))
            softmax = self._softmax(logits)

            def read(own: _Targets, found: Scores) -> Scores:
                logprobs, entropy = self._read(logits, softmax, own.places, own.tokens)
                return own.add(found[0], logprobs, own.numbers), own.add(
                    found[1], entropy, own.numbers
                )

            return self._over_targets(read, found, start, batch, order)

        found = self._over_chunks(visit, _no_scores(batch), batch)
        return found, (weight, head, sources, batch, order)

    def _backward(self, residuals: Any, d_found: Scores) -> tuple[Array, Array, None]:
        weight, head, sources, batch, order = residuals
        constrain, context = self.placement.constrain, self.placement.size(CONTEXT)

        def write(own: _Targets, d: _Softmax) -> _Softmax:
            d_logprobs, d_entropy = (_pick(gradient, own.numbers) for gradient in d_found)
            d_scaled = own.add(d.scaled, d_logprobs, own.places, own.tokens)
            return _Softmax(
                constrain(d_scaled, ROWS, CONTEXT, TENSOR),
                own.add(d.log_total, -d_logprobs, own.places),
                own.add(d.entropy, d_entropy, own.places),
            )

        def visit(count: int, start: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            (d_heads, d_sources), chunk = sums, self._chunk(sources, start, count)
            softmax, backward = jax.vjp(self._softmax, self._logits(head, chunk))
            zeros = jax.tree.map(jnp.zeros_like, softmax)
            (d_logits,) = backward(self._over_targets(write, zeros, start, batch, order))
            d_logits = d_logits.astype(head.dtype)
            d_chunk = product("...v,vd->...d", d_logits, head, jnp.float32).astype(chunk.dtype)
            d_chunk = self.placement.gather(d_chunk, (ROWS, CONTEXT), (ROWS,))
            parts = (x.reshape(len(d_heads), -1, x.shape[-1]) for x in (d_logits, chunk))
            return (
                constrain(d_heads + _by_row(*parts), (*ROWS, CONTEXT), TENSOR),
                jax.lax.dynamic_update_slice_in_dim(d_sources, d_chunk, start, axis=1),
            )

        # Each device's part of a row has a sum of its own, in float32.
        d_heads = jnp.zeros((len(sources) * context, *head.shape))
        sums = constrain(d_heads, (*ROWS, CONTEXT), TENSOR), jnp.zeros_like(sources)
        d_heads, d_sources = self._over_chunks(visit, sums, batch)
        return d_heads.sum(0).astype(weight.dtype), d_sources, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recomputing(head: OutputHead, weight: Array, sources: Array, batch: Batch) -> Scores:
    return head._forward(weight, sources, batch)[0]


_recomputing.defvjp(OutputHead._forward, OutputHead._backward)


def _no_scores(batch: Batch) -> Scores:
    return jnp.zeros(batch.targets.shape), jnp.zeros(batch.targets.shape)


def _by_row(d_logits: Array, chunk: Array) -> Array:
    """[rows, vocabulary, width]: each row's part of the head's gradient."""
    one = functools.partial(jnp.einsum, "cv,cd->vd", preferred_element_type=jnp.float32)
    # XLA's CPU backend is slower with a batch axis, even one of size 1.
    return one(d_logits[0], chunk[0])[None] if len(chunk) == 1 else jax.vmap(one)(d_logits, chunk)


def _pick(table: Array, *indices: Array) -> Array:
    """Indexes each row on its own. Written so, it tells XLA that no row needs another's device."""
    return jax.vmap(lambda row, *own: row[own])(table, *indices)

"""The trainer's logprob of each target in a batch of tree rows."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from tunix_common.models.decoder import Decoder
from tunix_common.models.placement import ROWS, TENSOR, Placement
from tunix_trainer.attention.backends import attention_for
from tunix_trainer.learning.batches import Batch

# Each chunk reads the head and adds to its gradient, so only long ones spend their time multiplying.
_CPU_CHUNK, _TPU_CHUNK = 512, 1024
# A CPU cuts the last chunk down to a multiple of this.
_CPU_GRAIN = 128


def target_logprobs(
    model: Decoder, batch: Batch, temperature: float, placement: Placement, remat: bool
) -> tuple[Array, Array]:
    """Returns each target's logprob and the entropy at its source, both [rows, targets].

    The vocabulary projection runs at the distinct sources only, a chunk at a time.
    """
    hidden = model(
        batch.tokens,
        batch.positions,
        attention_for(batch, model.config.attention_cap, placement),
        dtype=placement.dtype,
        # Between layers the tensor axis splits a row's tokens, so that it divides what remat keeps.
        between=lambda x: placement.constrain(x, ROWS, TENSOR),
        remat=remat,
    )
    hidden = placement.constrain(hidden, ROWS)
    length = batch.sources.shape[1]
    size = min(length, _TPU_CHUNK if placement.on_tpu else _CPU_CHUNK)
    grain = size if placement.on_tpu else _CPU_GRAIN
    sources = jnp.pad(batch.sources, [(0, 0), (0, -length % size)])

    def project(count: int, start: Array) -> Array:
        chunk = _pick(hidden, jax.lax.dynamic_slice_in_dim(sources, start, count, axis=1))
        logits = placement.constrain(model.logits(chunk), ROWS, None, TENSOR)
        logprobs = jax.nn.log_softmax(logits / temperature)
        entropy = jax.lax.stop_gradient(-jnp.sum(jnp.exp(logprobs) * logprobs, -1))
        places = jnp.clip(batch.places - start, 0, count - 1)
        found = jnp.stack([_pick(logprobs, places, batch.targets), _pick(entropy, places)])
        return jnp.where(places == batch.places - start, found, 0)

    def skip(start: Array) -> Array:
        return jnp.zeros((2, *batch.targets.shape))

    counts = [*range(grain, size, grain), size]
    branches: list[Callable[[Array], Array]] = [skip]
    branches += [functools.partial(project, count) for count in counts]

    def visit(start: Array) -> Array:
        # The shortest branch that covers the sources from `start` on. -(-a // b) rounds up.
        return jax.lax.switch(-((start - batch.source_count) // grain), branches, start)

    # The backward pass computes the logits again, unless there is one chunk and `remat` is off.
    again = remat or length > size
    starts = jnp.arange(0, length, size)
    logprobs, entropy = jax.lax.map(jax.checkpoint(visit) if again else visit, starts).sum(0)
    return logprobs, entropy


def _pick(table: Array, *indices: Array) -> Array:
    """Indexes each row on its own. Written so, it tells XLA that no row needs another's device."""
    return jax.vmap(lambda row, *own: row[own])(table, *indices)

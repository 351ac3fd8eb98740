"""A worker extension that lets the real vllm-tpu run on a CPU.

Its scheduler, runner, models and sampler stay as they are. Only what needs a TPU is replaced: some
compiler options, the device's memory and coordinates, the copy to it, and the attention kernel.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import compiler
from tpu_inference import utils
from tpu_inference.layers.common import attention_interface
from tpu_inference.runner import tpu_runner

from tunix_sampler.engines.external.vllm_worker import WeightsExtension


class Extension(WeightsExtension):
    pass


def _compile_options(*arguments, env_options_overrides=None, **named):
    kept = {k: v for k, v in (env_options_overrides or {}).items() if not k.startswith("xla_tpu")}
    return _real_compile_options(*arguments, env_options_overrides=kept, **named)


def _device_put(tree, *arguments, **named):
    """A CPU device may share the host's array, which the runner fills again while a step runs."""
    copied = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)
    return _real_device_put(copied, *arguments, **named)


def _mesh(shape, names, *, devices):
    return jax.sharding.Mesh(np.reshape(devices[: np.prod(shape)], shape), names)


def _paged_attention(
    q, k, v, cache, lengths, pages, starts, counts, *, sm_scale, sliding_window, soft_cap, **_
):
    """Nothing else reads the cache, so a slot simply holds its keys and then its values."""
    tokens, kv_heads, size = k.shape
    page_size, width = cache.shape[1], 2 * kv_heads * size
    pages = pages.reshape(len(lengths), -1)
    token = jnp.arange(tokens)
    owner = jnp.sum((token[:, None] >= starts[1:]) & (jnp.arange(len(lengths)) < counts[2]), axis=1)
    position = lengths[owner] - (starts[owner + 1] - token)
    slot = pages[owner, position // page_size] * page_size + position % page_size
    slots = cache.reshape(len(cache) * page_size, -1)
    new = jnp.concatenate([k, v], axis=1).reshape(tokens, width).astype(cache.dtype)
    slots = slots.at[jnp.where(owner < counts[2], slot, len(slots)), :width].set(new, mode="drop")
    queries = q.reshape(tokens, kv_heads, -1, size).astype(jnp.float32) * sm_scale

    def attend(sequence, mixed):
        place = jnp.arange(pages.shape[1] * page_size)
        own = slots[pages[sequence, place // page_size] * page_size + place % page_size, :width]
        own = jnp.where(place[:, None] < lengths[sequence], own, 0).astype(jnp.float32)
        keys, values = jnp.split(own.reshape(len(place), -1, size), 2, axis=1)
        scores = jnp.einsum("ikgd,jkd->kgij", queries, keys)
        scores = jnp.tanh(scores / soft_cap) * soft_cap if soft_cap else scores
        behind = position[:, None] - place
        visible = (behind >= 0) & (behind < (sliding_window or len(place)))
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30))
        result = jnp.einsum("kgij,jkd->ikgd", weights, values)
        return jnp.where((owner == sequence)[:, None, None, None], result, mixed)

    mixed = jax.lax.fori_loop(0, counts[2], attend, jnp.zeros_like(queries))
    return mixed.reshape(q.shape).astype(q.dtype), slots.reshape(cache.shape)


_real_compile_options, compiler.get_compile_options = compiler.get_compile_options, _compile_options
_real_device_put, jax.device_put = jax.device_put, _device_put
utils.hbm_usage_bytes = lambda devices: [(0, 2**30) for _ in devices]
tpu_runner.make_optimized_mesh = _mesh
attention_interface.ragged_paged_attention = _paged_attention
attention_interface.ragged_paged_attention_hd64 = _paged_attention

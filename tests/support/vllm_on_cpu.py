"""A worker extension that lets the real vllm-tpu run on a CPU.

Its scheduler, runner, models and sampler stay as they are. Only what needs a TPU is replaced: some
compiler options, the device's memory and coordinates, the copy to it, and the kernels for
attention, for the experts' products and sums, and for Gated DeltaNet.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import compiler
from jax.experimental.pallas import tpu as pallas_tpu
from tpu_inference import utils
from tpu_inference.kernels.gdn.v3 import wrapper as delta_net
from tpu_inference.layers.common import attention_interface, fused_moe_gmm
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


def _grouped_product(*, lhs, rhs, group_sizes, group_offset, fuse_act, **_):
    """`rhs` has the groups from `group_offset` on. The kernel leaves other groups' rows unwritten."""
    group = jnp.searchsorted(jnp.cumsum(group_sizes), jnp.arange(len(lhs)), side="right")
    is_own = (group - group_offset)[:, None] == jnp.arange(len(rhs))
    each = jnp.einsum("ti,gio->tgo", lhs, rhs, preferred_element_type=jnp.float32)
    result = jnp.where(is_own[..., None], each, 0).sum(1)
    if fuse_act:
        gate, up = jnp.split(result, 2, axis=-1)
        result = getattr(jax.nn, fuse_act)(gate) * up
    return result.astype(lhs.dtype)


def _weighted_sum(rows, order, weights, is_own, per_token):
    """vLLM's own plain form of this kernel rounds to bfloat16, which would hide small errors."""
    terms = jnp.where(is_own[:, None], rows[order] * weights[:, None].astype(jnp.float32), 0)
    return terms.reshape(-1, per_token, rows.shape[-1]).sum(1).astype(rows.dtype)


def _delta_net(
    qkv, b, a, tails, states, taps, _, log_rate, bias, *batch, n_kq, n_v, d_k, d_v, **__
):
    """The convolution and the recurrence, token by token. A sequence reads one slot, writes another."""
    starts, written, counts, lengths, read = batch
    strength = jax.nn.sigmoid(b.astype(jnp.float32))
    decay = jnp.exp(-jnp.exp(log_rate) * jax.nn.softplus(a.astype(jnp.float32) + bias))

    def unit_heads(x):
        x = x.reshape(n_kq, d_k)
        return jnp.repeat(x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6), n_v // n_kq, 0)

    def token(t, carry):
        tail, state, mixed = carry
        window = jnp.concatenate([tail, qkv[t, None].astype(jnp.float32)])
        convolved = jax.nn.silu((window * taps[:, 0].T).sum(0))
        q, k, v = jnp.split(convolved, [n_kq * d_k, 2 * n_kq * d_k])
        q, k, state = unit_heads(q) * d_k**-0.5, unit_heads(k), state * decay[t, :, None, None]
        error = v.reshape(n_v, d_v) - jnp.einsum("hk,hkv->hv", k, state)
        state += jnp.einsum("h,hk,hv->hkv", strength[t], k, error)
        return window[1:], state, mixed.at[t].set(jnp.einsum("hk,hkv->hv", q, state).ravel())

    def sequence(n, carry):
        caches, mixed = carry
        resumes = lengths[n] > starts[n + 1] - starts[n]
        first = [jnp.where(resumes, cache[read[n]], 0).astype(jnp.float32) for cache in caches]
        *last, mixed = jax.lax.fori_loop(starts[n], starts[n + 1], token, (*first, mixed))
        pairs = zip(caches, last, strict=True)
        return tuple(
            cache.at[written[n]].set(new.astype(cache.dtype)) for cache, new in pairs
        ), mixed

    blank = jnp.zeros((len(qkv), n_v * d_v))
    caches, mixed = jax.lax.fori_loop(0, counts[2], sequence, ((tails, states), blank))
    return caches, mixed.astype(qkv.dtype)


_real_compile_options, compiler.get_compile_options = compiler.get_compile_options, _compile_options
_real_device_put, jax.device_put = jax.device_put, _device_put
utils.hbm_usage_bytes = lambda devices: [(0, 2**30) for _ in devices]
tpu_runner.make_optimized_mesh = _mesh
attention_interface.ragged_paged_attention = _paged_attention
attention_interface.ragged_paged_attention_hd64 = _paged_attention
fused_moe_gmm.gmm_v2 = _grouped_product
fused_moe_gmm.ragged_gather_reduce = _weighted_sum
delta_net.fused_conv1d_gdn = _delta_net
# On a TPU without a SparseCore, vLLM gathers the experts' tokens in plain JAX.
pallas_tpu.get_tpu_info = lambda: SimpleNamespace(sparse_core=None)

"""Arrays laid out as external engines hold them, made with NumPy as a check on the device's work."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

_FUSED = {"q_proj": ["q_proj", "k_proj", "v_proj"], "gate_proj": ["gate_proj", "up_proj"]}
_PADDED_HEAD = 32


def flat(tensors, model, shards):
    """As SGLang-Jax: matrices are [inputs, outputs]. Each array comes with the axis that is split."""
    arrays = {}
    for name, tensor in tensors.items():
        if "k_proj" in name or "v_proj" in name:
            heads = np.split(tensor, model.kv_heads)
            count = max(shards, model.kv_heads)
            tensor = np.concatenate([heads[n * model.kv_heads // count] for n in range(count)])
        if "embed" in name or "lm_head" in name:
            arrays[name.replace(".weight", ".embedding")] = tensor, 0
        elif "norm" in name:
            arrays[name.replace(".weight", ".scale")] = tensor, None
        else:
            arrays[name] = tensor.T, 0 if "o_proj" in name or "down_proj" in name else -1
    return arrays


def by_head(tensors, model, shards):
    """As vLLM's JAX models: attention has an axis for heads, which are padded."""
    arrays = flat(tensors, model, shards)
    for name, (array, split) in arrays.items():
        if "self_attn" in name and "proj" in name:
            axis = split % array.ndim
            heads = np.split(array, array.shape[axis] // model.head_size, axis)
            padding = [(0, 0)] * array.ndim
            padding[axis] = 0, _PADDED_HEAD - model.head_size
            arrays[name] = np.stack([np.pad(head, padding) for head in heads], axis), axis
    return arrays


def fused(tensors, model, shards):
    """As vLLM's PyTorch models: each shard has its slice of several projections."""
    arrays = flat(tensors, model, shards)
    for name in list(arrays):
        first = name.split(".")[-2]
        if first in _FUSED:
            parts = [arrays.pop(name.replace(first, part))[0] for part in _FUSED[first]]
            slices = [np.split(part, shards, -1)[n] for n in range(shards) for part in parts]
            joined = "qkv_proj" if first == "q_proj" else "gate_up_proj"
            arrays[name.replace(first, joined)] = np.concatenate(slices, -1), -1
    return arrays


def blank_state(arrays, dtype=np.float32):
    """An engine's arrays, all zero, on all devices. The mesh has explicit axes, as SGLang-Jax's has."""
    mesh = jax.make_mesh((1, jax.device_count()), ("data", "tensor"), (AxisType.Explicit,) * 2)
    state = {}
    for name, (array, split) in arrays.items():
        spec = [None] * array.ndim
        if split is not None:
            spec[split] = "tensor"
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        state[name] = jax.device_put(np.zeros(array.shape, dtype), sharding)
    return state

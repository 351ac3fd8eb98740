"""Arrays laid out as external engines hold them, made with NumPy as a check on the device's work."""

import functools

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

_FUSED = {
    "q_proj": ("qkv_proj", ["q_proj", "k_proj", "v_proj"]),
    "gate_proj": ("gate_up_proj", ["gate_proj", "up_proj"]),
    "in_proj_q": ("in_proj_qkvz", ["in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"]),
    "in_proj_b": ("in_proj_ba", ["in_proj_b", "in_proj_a"]),
}
_AS_STORED = ("conv1d.weight", "A_log", "dt_bias", "gate.weight")
_PADDED_HEAD, _PADDED_UNITS = 32, 128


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
        elif name.endswith(_AS_STORED):
            arrays[name] = tensor, None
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
            joined, modules = _FUSED[first]
            parts = [arrays.pop(name.replace(first, module))[0] for module in modules]
            slices = [np.split(part, shards, -1)[n] for n in range(shards) for part in parts]
            arrays[name.replace(first, joined)] = np.concatenate(slices, -1), -1
    return arrays


def sliced_experts(tensors, model, shards, whole=False):
    """As vLLM's Qwen3.5 MoE: each shard has a padded slice of every expert, or `whole` experts."""
    arrays = fused({n: t for n, t in tensors.items() if ".experts." not in n}, model, shards)
    for layer in model.routed_layers:
        experts = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (tensors[f"{experts}.{n}_proj.weight"].mT for n in ("gate", "up", "down"))
        count = 1 if whole else shards
        slices = [np.split(part, count, -1)[n] for n in range(count) for part in (gate, up)]
        padding = [(0, 0), (0, 0), (0, _PADDED_UNITS - slices[0].shape[-1])]
        joined = np.concatenate([np.pad(part, padding) for part in slices], -1)
        arrays[f"{experts}.routed_experts.w13_weight"] = joined, 0 if whole else 2
        arrays[f"{experts}.routed_experts.w2_weight"] = down, 0 if whole else 1
    return arrays


whole_experts = functools.partial(sliced_experts, whole=True)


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

"""Qwen3 MoE and Qwen3.5 for one sequence, token by token, straight from the published tensors.

Like `naive.py`, it uses none of the product's code. Every expert computes every token.
"""

import functools
import json

import jax
import jax.numpy as jnp
from safetensors.numpy import load_file

from tests.support.naive import NaiveModel


class NaiveQwen(NaiveModel):
    """For a model from `write_model` with the default rotary embedding, and no biases or windows."""

    def __init__(self, folder):
        self.tensors = load_file(folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        self._logits = jax.jit(functools.partial(logits, config))


def logits(config, tensors, tokens, routes=None):
    """`routes`, [tokens, layers with experts, experts per token], overrule the routers."""
    offset = int(config["model_type"].startswith("qwen3_5"))
    given = None if routes is None else iter(routes.swapaxes(0, 1))
    embedding = jnp.asarray(tensors["model.embed_tokens.weight"])
    x = embedding[tokens]
    for index in range(config["num_hidden_layers"]):
        layer = _within(tensors, f"model.layers.{index}.")
        h = _rms(x) * (offset + layer["input_layernorm.weight"])
        if linear := _within(layer, "linear_attn."):
            x += _delta_net(config, linear, h)
        else:
            x += _attention(config, _within(layer, "self_attn."), h, offset)
        h = _rms(x) * (offset + layer["post_attention_layernorm.weight"])
        mlp = _within(layer, "mlp.")
        if "gate.weight" in mlp:
            x += _mixture(config, mlp, h, given and next(given))
        else:
            x += _mlp(mlp, h)
    x = _rms(x) * (offset + tensors["model.norm.weight"])
    return x @ tensors.get("lm_head.weight", embedding).T


def _within(tensors, prefix):
    return {name[len(prefix) :]: t for name, t in tensors.items() if name.startswith(prefix)}


def _rms(x):
    return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def _mlp(own, h):
    units = jax.nn.silu(h @ own["gate_proj.weight"].T) * (h @ own["up_proj.weight"].T)
    return units @ own["down_proj.weight"].T


def _attention(config, own, h, is_gated):
    heads, size, length = config["num_attention_heads"], config["head_dim"], len(h)
    turned = size // 4 if is_gated else size
    theta = config.get("rope_parameters", {}).get("rope_theta", 1e4)
    angles = jnp.outer(jnp.arange(length), theta ** -(jnp.arange(0, turned, 2) / turned))

    def rotate(x, name):
        x = _rms(x) * (is_gated + own[f"{name}_norm.weight"])
        pairs = (x[..., : turned // 2] + 1j * x[..., turned // 2 : turned]) * jnp.exp(1j * angles)[
            :, None
        ]
        return jnp.concatenate([pairs.real, pairs.imag, x[..., turned:]], -1)

    q = (h @ own["q_proj.weight"].T).reshape(length, heads, -1)
    k, v = ((h @ own[f"{n}_proj.weight"].T).reshape(length, -1, size) for n in "kv")
    k, v = (jnp.repeat(one, heads // k.shape[1], axis=1) for one in (rotate(k, "k"), v))
    scores = jnp.einsum("ihd,jhd->hij", rotate(q[..., :size], "q"), k) / size**0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    mixed = jnp.einsum("hij,jhd->ihd", weights, v)
    if is_gated:
        mixed *= jax.nn.sigmoid(q[..., size:])
    return mixed.reshape(length, -1) @ own["o_proj.weight"].T


def _delta_net(config, own, h):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    size, length, taps = config["linear_key_head_dim"], len(h), own["conv1d.weight"][:, 0].T
    padded = jnp.pad(h @ own["in_proj_qkv.weight"].T, [(len(taps) - 1, 0), (0, 0)])
    convolved = jax.nn.silu(sum(tap * padded[n : n + length] for n, tap in enumerate(taps)))
    q, k, v = jnp.split(convolved, [key_heads * size, 2 * key_heads * size], -1)
    q, k = (jnp.repeat(x.reshape(length, -1, size), heads // key_heads, 1) for x in (q, k))
    q, k = (x / jnp.sqrt(jnp.sum(x**2, -1, keepdims=True) + 1e-6) for x in (q, k))
    v = v.reshape(length, heads, -1)
    beta = jax.nn.sigmoid(h @ own["in_proj_b.weight"].T)
    step = jax.nn.softplus(h @ own["in_proj_a.weight"].T + own["dt_bias"])

    def token(state, inputs):
        q, k, v, alpha, beta = inputs
        # Equation 10 of "Gated Delta Networks", transposed.
        forget = jnp.eye(size) - beta[:, None, None] * k[:, :, None] * k[:, None]
        state = alpha[:, None, None] * forget @ state + jnp.einsum("h,hk,hv->hkv", beta, k, v)
        return state, jnp.einsum("hk,hkv->hv", q, state) / size**0.5

    inputs = q, k, v, jnp.exp(-jnp.exp(own["A_log"]) * step), beta
    mixed = jax.lax.scan(token, jnp.zeros((heads, size, v.shape[-1])), inputs)[1]
    gate = jax.nn.silu(h @ own["in_proj_z.weight"].T)
    return (_rms(mixed) * own["norm.weight"]).reshape(length, -1) * gate @ own["out_proj.weight"].T


def _mixture(config, own, h, routes):
    count = config["num_experts"]
    weights = jax.nn.softmax(h @ own["gate.weight"].T)
    if routes is None:
        routes = jnp.argsort(-weights)[:, : config["num_experts_per_tok"]]
    weights *= jax.nn.one_hot(routes, count).sum(1)
    if config.get("norm_topk_prob", config["model_type"] != "qwen3_moe"):
        weights /= weights.sum(1, keepdims=True)
    if "experts.gate_up_proj" in own:
        (gate, up), down = jnp.split(own["experts.gate_up_proj"], 2, 1), own["experts.down_proj"]
    else:
        gate, up, down = (
            jnp.stack([own[f"experts.{n}.{name}_proj.weight"] for n in range(count)])
            for name in ("gate", "up", "down")
        )
    outputs = (jax.nn.silu(h @ gate.mT) * (h @ up.mT)) @ down.mT
    y = jnp.einsum("te,etd->td", weights, outputs)
    if shared := _within(own, "shared_expert."):
        y += jax.nn.sigmoid(h @ own["shared_expert_gate.weight"].T) * _mlp(shared, h)
    return y

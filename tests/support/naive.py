"""A Llama written straight from Hugging Face's tensors, for one sequence, with nothing shared.

It uses none of the product's code, so it can say what the sampler and the trainer should compute.
"""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

_PAD_TO = 64


class NaiveModel:
    """For a model from `write_model` with the default rotary embedding and no biases."""

    def __init__(self, folder):
        self.tensors = load_file(folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        self._logits = jax.jit(functools.partial(_logits, config))

    def logprobs(self, tensors, tokens, temperature=1.0):
        """The logprob of each token given those before it; 0 for the first. Differentiable."""
        tokens = jnp.asarray(tokens)
        table = jax.nn.log_softmax(self._logits(tensors, tokens) / temperature)
        return jnp.concatenate([jnp.zeros(1), table[jnp.arange(len(tokens) - 1), tokens[1:]]])

    def values(self, tensors, weight, bias, tokens):
        """The value of the tokens before each, by a linear head; 0 for the first. Differentiable."""
        after = self._logits(tensors | {"lm_head.weight": weight[None]}, tokens)[:, 0] + bias
        return jnp.concatenate([jnp.zeros(1), after[:-1]])

    def entropies(self, tensors, tokens, temperature=1.0):
        """Of the distribution that each token was drawn from; 0 for the first. Differentiable."""
        chances = jax.nn.softmax(self._logits(tensors, tokens) / temperature)
        return jnp.concatenate([jnp.zeros(1), -jnp.sum(chances * jnp.log(chances), -1)[:-1]])

    def table(self, tensors, tokens, temperature=1.0):
        """[tokens, vocabulary] in NumPy: the logprobs of what follows each token."""
        # Later tokens change nothing for earlier ones, so padding spares compiles.
        padded = np.pad(tokens, (0, -len(tokens) % _PAD_TO))
        logits = np.asarray(self._logits(tensors, padded), np.float64)[: len(tokens)] / temperature
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def _logits(config, tensors, tokens):
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, length = config["hidden_size"] // heads, len(tokens)
    turn = jnp.exp(1j * jnp.outer(jnp.arange(length), 1e4 ** -(jnp.arange(0, size, 2) / size)))

    def norm(x, name):
        return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T

    def rotate(x):
        pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn[:, None]
        return jnp.concatenate([pairs.real, pairs.imag], -1)

    x = jnp.asarray(tensors["model.embed_tokens.weight"])[tokens]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(h, f"{layer}.self_attn.{n}_proj").reshape(length, -1, size) for n in "qkv"
        )
        k, v = (jnp.repeat(one, heads // kv_heads, axis=1) for one in (rotate(k), v))
        scores = jnp.einsum("ihd,jhd->hij", rotate(q), k) / size**0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
        mixed = jnp.einsum("hij,jhd->ihd", weights, v).reshape(length, -1)
        x += linear(mixed, f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gated = jax.nn.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x += linear(gated, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")

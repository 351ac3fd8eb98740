"""Divides a device's memory between the trainer, the sampler's weights and its KV cache.

It counts from the model's configuration, before any weights are downloaded. A run is refused only for
what must be held whatever the compiler does. Activations are estimated, and only size the cache.
"""

from tunix_common.algorithms.registry import algorithm_of
from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig
from tunix_common.models.mesh import MeshShape
from tunix_console.local.accelerators import Machine
from tunix_sampler.engines.embedded.cache_shape import cache_size, state_slots, stored_heads
from tunix_trainer.planning.sizes import run_sizes

# In float32: the weight, Adam's two moments, and the sum of its gradients.
_TRAINED_BYTES = 16
# The rest is left to fragmentation and to the programs themselves.
_USABLE_SHARE = 0.95
_USUAL_CACHE_EPISODES = 16


class MemoryBudget:
    """All sizes are bytes on one device."""

    def __init__(self, config: RunConfig, model: ModelConfig, machine: Machine) -> None:
        usual = "bfloat16" if machine.has_bfloat16 else "float32"
        self.precision = usual if config.precision == "auto" else config.precision
        self._config, self._model, self._platform = config, model, machine.platform
        self._sizes = run_sizes(model, config.train, self.precision)
        self._weights = self._sizes.weights * self._sizes.element_bytes

    def trainer_holds(self, mesh: MeshShape, *, publishes: bool) -> float:
        """The least that it needs. Unless it shares its devices, it `publishes` a snapshot."""
        sizes, train = self._sizes, self._config.train
        held = _TRAINED_BYTES * sizes.trained + 4 * sizes.old_critic
        if train.lora or train.critic_lora or algorithm_of(train).needs_reference:
            held += self._weights
        if publishes:
            held += sizes.published_bytes
        row = max(train.buckets or [self._config.rollout.max_episode_tokens])
        layer_inputs = self._model.layers * row * self._model.width * sizes.element_bytes
        return (held / mesh.width_shards + layer_inputs / mesh.context) / mesh.tensor

    def trainer_works_with(self, mesh: MeshShape) -> float:
        """About what a micro-batch adds: its gradient, or the output head with the head's gradient."""
        head = self._model.vocabulary * self._model.width * (self._sizes.element_bytes + 4)
        return max(4 * self._sizes.trained / mesh.width_shards, head) / mesh.tensor

    def sampler_weights(self, tensor: int, *, stages: bool) -> float:
        """A sampler that `stages` updates beside the weights that it serves has two copies."""
        return (2 if stages else 1) * self._weights / tensor

    def cache_bytes(self, tensor: int, tokens: int) -> float:
        """The embedded engine adds spare pages, and pads heads to suit the device's kernel."""
        config, model = self._config, self._model
        states = state_slots(config, model) * self._sizes.state_bytes / tensor
        if config.sampler.engine != "jax":
            return states + tokens * self._sizes.cached_token_bytes / tensor
        sequences, longest = config.sampler.max_sequences, config.rollout.max_episode_tokens
        slots = cache_size(self._platform, tokens, sequences, longest).slots
        heads, head_size = stored_heads(self._platform, model.kv_heads // tensor, model.head_size)
        cached = 2 * len(model.attention_layers) * heads * head_size
        return states + slots * cached * self._sizes.element_bytes

    def least_cache_tokens(self, episodes: int) -> int:
        """The run file's size, or else enough for so many of the longest episodes."""
        config = self._config
        return config.sampler.cache_tokens or episodes * config.rollout.max_episode_tokens

    def cache_tokens(self, tensor: int, capacity: float | None, others: float) -> int:
        """The run file's size, or else the usual one, cut to fit beside `others` bytes.

        Of the room that is left, a fifth is kept for the activations that nothing here counts.
        """
        config = self._config
        longest = config.rollout.max_episode_tokens
        usual = _USUAL_CACHE_EPISODES * longest
        if config.sampler.cache_tokens or capacity is None:
            return config.sampler.cache_tokens or usual
        room = 0.8 * (capacity * _USABLE_SHARE - others)
        sizes = range(usual, longest, -longest)
        return next((n for n in sizes if self.cache_bytes(tensor, n) <= room), longest)

    def check(self, who: str, needed: float, capacity: float | None) -> None:
        """Raises InputError, with the cures that suit this run, if `needed` cannot fit."""
        if capacity is None or needed <= capacity:
            return
        config, cures = self._config, []
        if "trainer" in who and not config.train.lora:
            cures.append(
                "set `train.lora` (a frozen weight takes "
                f"{self._sizes.element_bytes} bytes, and a trained one {_TRAINED_BYTES})"
            )
        if "trainer" in who and config.train.has_critic and not config.train.critic_adapter:
            cures.append("set `train.critic_lora`")
        if config.precision == "float32":
            cures.append("remove `precision: float32`")
        if "sampler" in who and config.sampler.cache_tokens:
            cures.append("lower sampler.cache_tokens")
        if "sampler" in who and self._model.linear:
            cures.append("lower sampler.max_sequences or sampler.saved_states")
        cures += ["lower rollout.max_episode_tokens", "choose a smaller model"]
        raise InputError(
            f"The model does not fit: {who} would need at least {needed / 2**30:.1f} GiB on each "
            f"device, which has {capacity / 2**30:.1f}. Use more devices, {', '.join(cures[:-1])}, "
            f"or {cures[-1]}."
        )

"""What the sampler adds to vLLM's worker. Only vLLM's own process imports this."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
from tpu_inference import utils
from tpu_inference.core.hybrid_coordinator import maybe_install_hybrid_coordinator_hooks
from tpu_inference.layers.common import fused_moe_gmm
from tpu_inference.layers.vllm.quantization import unquantized
from tpu_inference.runner.persistent_batch_manager import PersistentBatchManager
from tpu_inference.worker.tpu_worker import TPUWorker
from vllm.v1.kv_cache_interface import MambaSpec

from tunix_common.config.lora import LoraConfig
from tunix_common.weights.pieces import BadWeights
from tunix_sampler.engines.external.arrays import EngineState
from tunix_sampler.engines.external.handover import serve_staging
from tunix_sampler.engines.staging import room_for_updates


class WeightsExtension:
    """vLLM makes this a base class of its worker, whose methods `collective_rpc` can call."""

    model_runner: Any
    tunix_room: int
    tunix_state: EngineState

    def tunix_load(self, folder: str, precision: str, lora: dict[str, Any] | None) -> str | None:
        """Takes over the model's weights. Returns why it cannot, if so."""
        adapter = LoraConfig(**lora) if lora else None
        try:
            self.tunix_state = EngineState(
                self.model_runner.state, Path(folder), precision, adapter, self.tunix_room
            )
        except BadWeights as error:
            return str(error)
        _serve_from(self.model_runner, self.tunix_state)
        return None

    def tunix_connect(self, path: str) -> float:
        """Starts to take updates from the sampler. Returns `Stager.late_share`."""
        serve_staging(path, self.tunix_state.stager)
        return self.tunix_state.stager.late_share

    def tunix_swap(self) -> None:
        self.tunix_state.stager.swap()
        _serve_from(self.model_runner, self.tunix_state)


def _serve_from(runner: Any, state: EngineState) -> None:
    runner.state = state.tree
    # Without this, the runner would go on with the old arrays.
    runner.refresh_state_leaves()


def _prepared_cache_spec(worker: Any) -> Any:
    """vLLM first asks for this with the weights loaded, and with no cache or scheduler yet."""
    if not hasattr(worker, "tunix_room"):
        _leave_room_for_updates(worker)
        # Only a forked engine core inherits these. Without them, the scheduler hands out more
        # places for linear attention's states than there are, and sequences silently share one.
        maybe_install_hybrid_coordinator_hooks(worker.vllm_config)
    return _cache_spec(worker)


def _leave_room_for_updates(worker: Any) -> None:
    """Takes the room to stage an update out of `gpu_memory_utilization`."""
    cache, devices = worker.cache_config, len(worker.devices)
    # With linear attention, to describe the layers also fixes the cache's size, which is undone.
    blocks = cache.num_gpu_blocks_override
    longest, states = _cache_needs(_cache_spec(worker).values(), worker.vllm_config)
    cache.num_gpu_blocks_override = blocks
    free = (worker.determine_available_memory() - states) / devices
    worker.tunix_room = room_for_updates(worker.model_runner.state, free, longest / devices)
    memory = sum(limit for _, limit in utils.hbm_usage_bytes(worker.devices))
    cache.gpu_memory_utilization -= worker.tunix_room * devices / memory


def _cache_needs(layers: Collection[Any], config: Any) -> tuple[int, int]:
    """In bytes: the longest sequence's keys and values, and all sequences' recurrent states."""
    if any(isinstance(layer, MambaSpec) for layer in layers):
        # Such a model's pages are described as padded to one size, but are not allocated so.
        layers = [dataclasses.replace(layer, page_size_padded=None) for layer in layers]
    sizes = [(layer, layer.max_memory_usage_bytes(config)) for layer in layers]
    longest = sum(size for layer, size in sizes if not isinstance(layer, MambaSpec))
    state = sum(size for layer, size in sizes if isinstance(layer, MambaSpec))
    return longest, state * config.scheduler_config.max_num_seqs


def _scores_in_float32(name: str, logits: jax.Array) -> jax.Array:
    """vLLM reports the experts with the highest logits, but uses those with the highest scores.

    Scores in bfloat16 tie where logits do not, and it would then report a route that it did not take.
    """
    return _scores(name, logits.astype("float32"))


def _update_batch_with_true_tokens(batch: Any, step: Any, *arguments: Any) -> Any:
    """Gives each request that returns to the batch the tokens that the scheduler has for it.

    The runner holds id 0 in place of a token that is still being sampled, and never fills it in if
    the request is preempted just then. The rest of the reply would follow from that wrong token.
    """
    for name, tokens in step.scheduled_cached_reqs.all_token_ids.items():
        request = batch.requests[name]
        reply = tokens[len(request.prompt_token_ids) :]
        request.output_token_ids[: len(reply)] = reply
    return _update_batch(batch, step, *arguments)


def _to_jax_unshared(tensor: Any, **options: Any) -> jax.Array:
    """vLLM frees each tensor that it has loaded, which fails if NumPy has viewed it, as in float32."""
    return _to_jax(tensor.clone() if tensor.itemsize == 4 else tensor, **options)


# vLLM lets an extension override no method, and its TPU backend takes no other worker class.
_cache_spec, TPUWorker.get_kv_cache_spec = TPUWorker.get_kv_cache_spec, _prepared_cache_spec
_update_batch = PersistentBatchManager.update_states
PersistentBatchManager.update_states = _update_batch_with_true_tokens
_to_jax, unquantized.t2j = unquantized.t2j, _to_jax_unshared
_scores, fused_moe_gmm.apply_scoring_fn = fused_moe_gmm.apply_scoring_fn, _scores_in_float32

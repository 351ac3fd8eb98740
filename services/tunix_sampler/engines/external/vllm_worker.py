"""What the sampler adds to vLLM's worker. Only vLLM's own process imports this."""

from pathlib import Path
from typing import Any

from tpu_inference.worker.tpu_worker import TPUWorker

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


def _memory_for_cache(worker: Any) -> int:
    """What `gpu_memory_utilization` leaves after the weights, less the room to stage an update."""
    free, devices = _memory_after_weights(worker), len(worker.devices)
    layers = worker.get_kv_cache_spec().values()
    longest = sum(layer.max_memory_usage_bytes(worker.vllm_config) for layer in layers)
    weights = worker.model_runner.state
    worker.tunix_room = room_for_updates(weights, free / devices, longest / devices)
    return int(free - worker.tunix_room * devices)


# vLLM lets an extension override no method, and its TPU backend takes no other worker class.
_memory_after_weights = TPUWorker.determine_available_memory
TPUWorker.determine_available_memory = _memory_for_cache

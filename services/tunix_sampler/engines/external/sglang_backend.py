"""SGLang-Jax, in this process: it has no call for new weights, so we replace its arrays."""

import asyncio
import secrets
import signal
import time
from collections.abc import AsyncIterator, Collection
from typing import Any

import jax
import numpy as np

from tunix_common.config import RunConfig
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_sampler.engines.base import EngineDead, Request
from tunix_sampler.engines.external.arrays import EngineState
from tunix_sampler.engines.external.engine import AttemptPart
from tunix_sampler.engines.external.settings import on_cpu, precision, with_options
from tunix_sampler.engines.staging import room_for_updates
from tunix_sampler.engines.updates import Staging

# SGLang-Jax reserves this many positions of its context length for itself.
_RESERVED_TOKENS = 8
# Its TPU kernel has room for 131,072 pages. With its own default of one token in each, it would run
# only 15 requests of 8,192 tokens at a time.
_PAGE_TOKENS = 128
_STREAM_TOKENS = 16
_IDLE_SECONDS = 0.002
_FLUSH_SECONDS = 300


class SglangBackend:
    """The `Backend` for SGLang-Jax, whose scheduler runs in threads of the sampler's process.

    SGLang-Jax expects a process of its own, so `_launch` patches its signal handling, its logging
    and its idle loop, as well as the size of its KV cache.
    """

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._manager: Any
        self._runner: Any
        self._listening: asyncio.Task[None]
        self._room: int
        self._state: EngineState
        self.late_share = 0.0

    async def start(self) -> Staging:
        loop = asyncio.get_running_loop()
        failed = asyncio.Event()
        # SGLang-Jax's threads report an error by sending SIGQUIT.
        loop.add_signal_handler(signal.SIGQUIT, failed.set)
        await asyncio.to_thread(self._launch)
        # If the manager started this task itself, it would also replace the sampler's SIGTERM
        # handler.
        self._manager.no_create_loop = True
        self._listening = asyncio.create_task(self._manager.handle_loop())
        loop.add_signal_handler(signal.SIGQUIT, self._listening.cancel)
        if failed.is_set():
            self._listening.cancel()
        await asyncio.to_thread(self._take_over_weights)
        self.late_share = self._state.stager.late_share
        return self._state.stager

    def _take_over_weights(self) -> None:
        config, runner = self._config, self._runner
        tree = jax.tree.unflatten(runner._model_state_def, runner.model_state_leaves)
        folder = model_folder(config.model, weights=True)
        self._state = EngineState(tree, folder, precision(config), config.train.lora, self._room)
        runner.model_state_leaves = self._state.leaves

    def _launch(self) -> None:
        import psutil
        from sgl_jax.srt.entrypoints import engine
        from sgl_jax.srt.server_args import ServerArgs
        from sgl_jax.srt.utils import common_utils

        # Otherwise SGLang-Jax adds its own log handler, and every line appears twice.
        common_utils._logger_initialized = True
        # This function installs signal handlers, which only the main thread may do. We launch from
        # another thread, so that the main one can answer health checks while the engine compiles.
        engine._set_envs_and_config = lambda arguments: None
        self._mend_llama3_rotary()
        self._leave_room_for_updates()
        if on_cpu():
            _mend_shared_buffer()
        launched = engine.Engine(server_args=ServerArgs(**self._options(ServerArgs)))
        scheduler = launched.scheduler_info["scheduler"]
        self._manager = launched.tokenizer_manager
        self._runner = scheduler.tp_worker.worker.model_runner
        # The scheduler and its worker report errors by signalling their parent process. Here that
        # must be this process, not its parent.
        scheduler.parent_process = scheduler.tp_worker.parent_process = psutil.Process()
        check_memory = scheduler.on_idle

        def rest() -> None:
            # Otherwise the idle scheduler spins, and competes with the sampler for the GIL.
            check_memory()
            time.sleep(_IDLE_SECONDS)

        scheduler.on_idle = rest

    def _leave_room_for_updates(self) -> None:
        """Takes the room to stage an update out of what `mem_fraction_static` leaves for the cache."""
        from sgl_jax.srt.model_executor.model_runner import ModelRunner

        after_weights = ModelRunner._profile_available_bytes

        def for_cache(runner: Any, total: int) -> int:
            free = after_weights(runner, total)
            longest = runner._compute_cell_size() * runner.model_config.context_len
            self._room = room_for_updates(runner.model_state_leaves, free, longest)
            return int(free - self._room)

        ModelRunner._profile_available_bytes = for_cache

    def _mend_llama3_rotary(self) -> None:
        """Fixes a bug: SGLang-Jax defines Llama 3's scaled frequencies, but uses unscaled ones."""
        from sgl_jax.srt.layers.embeddings import Llama3RotaryEmbedding

        rotary = read_model_config(model_folder(self._config.model)).rotary
        initialize = Llama3RotaryEmbedding.__init__

        def with_scaling(embedding: Any, *arguments: Any, **named: Any) -> None:
            initialize(embedding, *arguments, **named)
            embedding._inv_freq_np = np.array(rotary.frequencies, np.float32)

        Llama3RotaryEmbedding.__init__ = with_scaling

    def _options(self, arguments: Any) -> dict[str, Any]:
        config = self._config
        usual = {
            # With one seed, every replica would draw the same random numbers.
            "random_seed": secrets.randbits(31),
            "context_length": config.rollout.max_episode_tokens + _RESERVED_TOKENS,
            "stream_interval": _STREAM_TOKENS,
            "page_size": _PAGE_TOKENS,
        }
        if on_cpu():
            cache_tokens = config.sampler.cache_tokens or 16 * config.rollout.max_episode_tokens
            usual |= {"disable_precompile": True, "page_size": 1, "max_total_tokens": cache_tokens}
            # Its attention for a CPU cannot write to the separate cache for sliding windows.
            usual["disable_hybrid_swa_memory"] = True
        fixed = {
            "model_path": str(model_folder(config.model, weights=True)),
            "dtype": precision(config),
            "max_running_requests": config.sampler.max_sequences,
            "tp_size": config.sampler.tensor_parallel or 1,
            "enable_single_process": True,
            # With a tokenizer, SGLang-Jax drops special tokens from the output ids.
            "skip_tokenizer_init": True,
            "stream_output": False,
        }
        return with_options(config, arguments, usual, fixed)

    async def watch(self) -> None:
        await asyncio.wait([self._listening])
        cause = None if self._listening.cancelled() else self._listening.exception()
        raise EngineDead("SGLang-Jax has failed; its own error is in the log") from cause

    async def attempt(self, name: str, request: Request) -> AsyncIterator[AttemptPart]:
        from sgl_jax.srt.managers.io_struct import GenerateReqInput

        asked = GenerateReqInput(
            rid=name,
            input_ids=request.prompt.tolist(),
            sampling_params={
                "temperature": request.temperature,
                "top_p": request.top_p,
                "top_k": request.top_k or -1,
                "max_new_tokens": request.max_tokens,
                "stop_token_ids": sorted(request.stop_tokens),
            },
            stream=True,
            return_logprob=True,
            # Without this, each output repeats the logprobs of all the earlier ones.
            logprob_start_len=len(request.prompt) - 1,
        )
        seen = 0
        try:
            async for output in self._manager.generate_request(asked, None):
                tokens = output.get("output_ids", [])[seen:]
                scored = output["meta_info"].get("output_token_logprobs", [])[seen:]
                if [token for _, token, _ in scored] != tokens:
                    raise RuntimeError("SGLang-Jax did not give one logprob for each token")
                seen += len(tokens)
                yield AttemptPart([(int(token), float(logprob)) for logprob, token, _ in scored])
        finally:
            # SGLang-Jax leaks the state of a request that is aborted while still queued.
            self._manager.rid_to_state.pop(name, None)

    async def interrupt(self, names: Collection[str]) -> None:
        for name in names:
            self._manager.abort_request(name)

    async def swap(self) -> None:
        # The flush is refused until the last batch is done, so its success also shows that the old
        # arrays are no longer in use.
        deadline = time.monotonic() + _FLUSH_SECONDS
        while not (await self._manager.flush_cache()).success:
            if time.monotonic() > deadline:
                raise EngineDead("SGLang-Jax did not drop its prefix cache")
            await asyncio.sleep(_IDLE_SECONDS)
        await asyncio.to_thread(self._state.stager.swap)
        self._runner.model_state_leaves = self._state.leaves


def _mend_shared_buffer() -> None:
    """Fixes a bug: SGLang-Jax lists a step's cache slots in the array that the last step still reads.

    A CPU device shares an array with the host if it happens to be aligned. Sequences would then
    attend to one another's tokens.
    """
    from sgl_jax.srt.managers.schedule_batch import ScheduleBatch

    list_slots = ScheduleBatch._merge_cache_loc
    ScheduleBatch._merge_cache_loc = lambda *given, **named: list_slots(*given, **named).copy()

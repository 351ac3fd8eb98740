"""A model in this process: its tokenizer and an engine, with no sampler or rollout worker between."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

import numpy as np

from tunix_common.config import RunConfig
from tunix_common.config.pipeline import RolloutConfig
from tunix_common.errors import InputError, device_memory_shortage, first_cause
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.rpc.arrays import pack_floats, pack_ints, unpack_ints
from tunix_console.local.checkpoints import Checkpoint
from tunix_console.local.preflight import check_weights
from tunix_rollout.agent_loop import Environment
from tunix_rollout.program_loop import ProgramLoop, ProgramSettings
from tunix_rollout.tokens.chat import Chat
from tunix_rollout.tokens.reply_tree import GrowingSegment, IsOver, ReplyTree
from tunix_sampler.engines.base import Request
from tunix_sampler.engines.registry import make_engine
from tunix_sampler.engines.updates import one_by_one


class LocalModel:
    """Samples from `config.model`, or from a checkpoint of it, inside a `running` block."""

    def __init__(self, config: RunConfig, checkpoint: Checkpoint | None, contexts: int) -> None:
        """Unless the settings give its size, the KV cache holds so many whole `contexts`."""
        tokens = config.sampler.cache_tokens or contexts * config.rollout.max_episode_tokens
        sampler = config.sampler.model_copy(update={"cache_tokens": tokens})
        self._config = config = config.model_copy(update={"sampler": sampler})
        self._checkpoint = checkpoint
        self.chat = Chat(model_folder(config.model), config.rollout.template_args)
        self._engine = make_engine(config)
        check_weights(model_folder(config.model, weights=True))
        self._seeds = np.random.default_rng()
        self.temperature = config.eval_sampling.temperature

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Loads the weights and compiles. If the engine dies, the block ends with its error."""
        try:
            await self._engine.start()
            async with asyncio.TaskGroup() as tasks:
                engine = tasks.create_task(self._engine.run())
                if self._checkpoint:
                    await self._load(self._checkpoint)
                yield
                engine.cancel()
        except Exception as error:
            cause = first_cause(error)
            if shortage := device_memory_shortage(cause):
                raise InputError(
                    f"The model does not fit on the devices ({shortage}). Lower "
                    "rollout.max_episode_tokens or sampler.cache_tokens, or set JAX_PLATFORMS=cpu."
                ) from None
            raise cause from cause.__cause__

    async def _load(self, checkpoint: Checkpoint) -> None:
        """As a trainer's update would arrive: the whole model, or with LoRA its adapter."""
        from tunix_trainer.export import TrainedTensors

        model, lora = read_model_config(model_folder(self._config.model)), self._config.train.lora
        step = checkpoint.step
        tensors = TrainedTensors(checkpoint.folder, step, model, lora)
        await self._engine.update(step, one_by_one(tensors))

    def new_tree(self, limits: RolloutConfig, temperature: float) -> ReplyTree:
        return ReplyTree(
            self.chat,
            functools.partial(self._generate, temperature),
            max_tokens=limits.max_episode_tokens,
            max_reply_tokens=limits.max_turn_tokens,
            rerender=limits.rerender,
            stops=limits.stop,
        )

    def new_loop(
        self, environment: Environment, limits: RolloutConfig, temperature: float
    ) -> ProgramLoop:
        """What answers a program's calls."""
        settings = ProgramSettings(
            limits, temperature, self.chat.takes_tools, self.chat.call_format
        )
        trees = self.new_tree(limits, temperature), self.new_tree(limits, temperature)
        return ProgramLoop(environment, *trees, settings)

    async def _generate(
        self, temperature: float, segment: GrowingSegment, max_tokens: int, is_over: IsOver | None
    ) -> None:
        stops, seed = frozenset(self.chat.stop_tokens), int(self._seeds.integers(2**63))
        prompt, usual = unpack_ints(segment.tokens()), self._config.eval_sampling
        request = Request(prompt, max_tokens, temperature, stops, seed, usual.top_p, usual.top_k)
        async with contextlib.aclosing(self._engine.generate(request)) as chunks:
            async for chunk in chunks:
                segment.add_sampled(
                    pack_ints(chunk.tokens), pack_floats(chunk.logprobs), pack_ints(chunk.versions)
                )
                if is_over and is_over():
                    return

"""What Tunix's rollout node is given, so that it plays the same episodes as ours, and quickly.

- This project's environments, prompts and chat template.
- A thread for each episode's `env.step`. Its default is four more than the machine has cores.
- A few fixed shapes, compiled at the start. Its sampler otherwise compiles for each token budget.
- The stop token of each reply, which its `vanilla` sampler leaves out, and so would never train.
- A seed for each node's sampler. Tunix gives them all the same one.
- A held-out score, which `dist_rl` lacks. It takes one batched call of the sampler for each turn.
"""

import asyncio
import dataclasses
import functools
import inspect
import json
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from tunix.dist_rl.common import registry
from tunix.dist_rl.launch.nodes import rollout as rollout_node
from tunix.dist_rl.rollout import vanilla_sampler
from tunix.dist_rl.rollout.sampler import SamplingParams, SamplingRequest, SamplingResponse
from tunix.generate import utils as generate_utils
from tunix.rl.agentic.agents.model_agent import ModelAgent
from tunix.rl.agentic.agents.tool_agent import ToolAgent
from tunix.rl.agentic.environments.base_environment import BaseTaskEnv

from benchmarks.drivers.tunix_cluster import Job, episodes_in_flight
from benchmarks.drivers.tunix_model import WeightsFile
from tunix_common.user_code.loading import load_object

Message = dict[str, str]


class Environment(BaseTaskEnv):
    """Plays one of this project's environments, built as our environment host would build it."""

    job: ClassVar[Job]

    def __init__(
        self, group: int, group_index: int, task: dict[str, Any] | None = None, **_: Any
    ) -> None:
        job, cls = self.job, load_object(self.job.environment)
        task = task or job.tasks[group % len(job.tasks)]
        self._inner = cls.__new__(cls)
        self._inner.seed = hash((job.seed, group))
        self._inner.__init__(task, group_id=group, pair_index=group_index, **job.args)
        super().__init__(task, max_steps=self._inner.max_steps)

    def reset(self) -> tuple[Any, dict[str, Any]]:
        return _settled(self._inner.reset())

    def step(self, action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        return _settled(self._inner.step(action))

    def close(self) -> None:
        _settled(self._inner.close())


def _settled(value: Any) -> Any:
    return asyncio.run(value) if inspect.iscoroutine(value) else value


class SamePrompts:
    """Gives one of Tunix's agents the messages that ours builds."""

    opening: ClassVar[list[Message]]

    def _init_messages(self, system_prompt: str) -> None:
        self._messages = list(self.opening)

    def _observation_to_messages(self, observation: Any, *outcome: Any) -> None:
        if isinstance(observation, dict) and "tool_outputs" in observation:
            for text in observation["tool_outputs"].values():
                self._messages.append({"role": "tool", "content": text})
        elif observation:
            super()._observation_to_messages(observation, *outcome)


class PlainAgent(SamePrompts, ModelAgent):
    pass


class CallingAgent(SamePrompts, ToolAgent):
    pass


class Template:
    """The model's own chat template. Tunix's default would repeat the system prompt in each turn."""

    def __init__(self, tokenizer: Any) -> None:
        self._render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
        _, _, closing = self._render([{"role": "assistant", "content": "REPLY"}]).partition("REPLY")
        self._closing: list[int] = tokenizer.encode(closing, add_special_tokens=False)

    def parse(
        self, messages: list[Message], add_generation_prompt: bool, is_first_msg: bool
    ) -> str:
        before = [] if is_first_msg else [{"role": "system", "content": ""}]
        text = self._render(before + messages, add_generation_prompt=add_generation_prompt)
        return text.removeprefix(self._render(before)) if before else text

    def update_assistant_end_tokens(self, tokens: np.ndarray) -> tuple[np.ndarray, int]:
        """Adds what the template puts after a reply, less the stop token if that was sampled."""
        has_stopped = list(tokens[-1:]) == self._closing[:1]
        added = self._closing[1:] if has_stopped else self._closing
        return np.array([*tokens, *added], np.int32), len(added)


class Sampler(vanilla_sampler.VanillaSampler):
    """Tunix's own sampler, in fixed shapes, with weights from a file."""

    job: ClassVar[Job]
    folder: ClassVar[Path]

    async def start(self, **_: Any) -> bool:
        threads = ThreadPoolExecutor(max(256, episodes_in_flight(self.job)))
        asyncio.get_running_loop().set_default_executor(threads)
        self._rng = jax.random.PRNGKey(zlib.crc32(f"{self.job.seed} {self.server_id}".encode()))
        self.cache_size = self.job.prompt_lengths[-1] + self.job.turn_tokens
        self._template = Template(self.tokenizer.tokenizer)
        self._is_compiled = False
        return True

    async def sample(self, request: SamplingRequest, **_: Any) -> SamplingResponse:
        (reply,) = await self._sample_batch([request.prompt])
        # The limit is below a whole turn's only where the episode is about to fill its row.
        tokens = reply.token_ids[: request.max_tokens]
        return dataclasses.replace(
            reply, token_ids=tokens, logprobs=reply.logprobs[: len(tokens)], text=self._text(tokens)
        )

    async def _sample_batch(self, prompts: list[Any]) -> list[SamplingResponse]:
        rows = [self.tokenize(one) if isinstance(one, str) else one for one in prompts]
        length = min(n for n in self.job.prompt_lengths if n >= max(map(len, rows)))
        budget = SamplingParams(max_tokens=self.job.turn_tokens)
        requests = [SamplingRequest(prompt=row, sampling_params=budget) for row in rows]
        return await super().sample(requests, max_prompt_length=length)

    def _text(self, tokens: np.ndarray) -> str:
        stops = self.config.eos_tokens
        return self.tokenizer.decode([token for token in tokens.tolist() if token not in stops])

    async def get_weight_sync_metadata(self, **_: Any) -> list[Any]:
        return [WeightsFile(self.folder).work_unit_metadata(self.server_id)]

    async def weight_sync(self, request: Any, **_: Any) -> bool:
        self.transformer_state = WeightsFile(self.folder).read(like=self.transformer_state)
        if not self._is_compiled:
            for length in self.job.prompt_lengths:
                await self._sample_batch([np.ones(length, np.int32)])
            self._is_compiled = True
        if self.job.eval_tasks and request.policy_version % self.job.eval_every == 0:
            reward = await self._evaluate()
            line = {"step": request.policy_version, "reward": reward, "time": time.time()}
            with (self.folder / "evals.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
        return True

    async def _evaluate(self) -> float:
        """Plays the held-out tasks in step, so all must have the same number of turns."""
        tasks = self.job.eval_tasks
        envs = [Environment(-1 - place, 0, task) for place, task in enumerate(tasks)]
        chats = [[*self.job.opening, {"role": "user", "content": env.reset()[0]}] for env in envs]
        total = 0.0
        for _ in range(envs[0].max_steps):
            prompts = [self._template.parse(chat, True, True) for chat in chats]
            texts = [self._text(reply.token_ids) for reply in await self._sample_batch(prompts)]
            # In a thread, since an `async` environment needs an event loop of its own.
            results = await asyncio.to_thread(list, map(Environment.step, envs, texts))
            for chat, text, (observation, reward, _, _) in zip(chats, texts, results, strict=True):
                total += reward
                chat.append({"role": "assistant", "content": text})
                chat.append({"role": "user", "content": observation})
        return total / len(envs)


def install(job: Job, folder: Path) -> None:
    Environment.job = Sampler.job = job
    Sampler.folder, SamePrompts.opening = folder, job.opening
    registry.register_env(Environment)
    registry.register_agent(PlainAgent)
    registry.register_agent(CallingAgent)
    vanilla_sampler.VanillaSampler = Sampler
    rollout_node._create_chat_parser = lambda settings, tokenizer: Template(tokenizer)
    find_stop = generate_utils.np_find_first_eos_idx
    generate_utils.np_find_first_eos_idx = lambda ids, stop: min(find_stop(ids, stop) + 1, len(ids))

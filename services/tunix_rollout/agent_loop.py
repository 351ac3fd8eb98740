"""The agent loop: plays one episode, from the task to the reward.

Whatever goes wrong in it ends this episode alone, with the status `error` or `timeout`.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np

from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.episodes import GRADED
from tunix_common.protos.broker_pb2 import Lease
from tunix_common.protos.environment_pb2 import Finish, Outcome, Reset, Result
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.rpc.limits import MAX_EPISODE_BYTES, OverLimit, check_size
from tunix_common.rpc.pool import Pool
from tunix_common.telemetry.timeline import Timeline
from tunix_rollout.agent_adapter import AgentAdapter, turn_limit
from tunix_rollout.clients.environment import EnvironmentClient
from tunix_rollout.clients.sampler import SamplerClient, Samplers
from tunix_rollout.tokens.chat import Chat
from tunix_rollout.tokens.reply_tree import Transcript

_STATUS = {
    Finish.REASON_COMPLETED: Episode.STATUS_COMPLETED,
    Finish.REASON_MAX_TURNS: Episode.STATUS_MAX_TURNS,
    Finish.REASON_TRUNCATED: Episode.STATUS_TRUNCATED,
}
# Longer text than this is tokenized in a thread, so that other episodes advance meanwhile.
_INLINE_CHARACTERS = 4000

_log = logging.getLogger(__name__)


class PromptTooLong(Exception):
    """The task leaves the model no room to reply."""


@dataclass(frozen=True)
class EpisodeSetup:
    """What the episodes of one environment share."""

    config: RunConfig
    environment: EnvironmentConfig
    make_agent: Callable[[], Any]
    chat: Chat
    hosts: Pool
    samplers: Samplers


async def run_episode(setup: EpisodeSetup, lease: Lease, index: int, timeline: Timeline) -> Episode:
    """Plays the episode, again after a failure while it has retries left that could help."""
    for attempts in range(1, setup.config.rollout.retries + 2):
        attempt = _Attempt(setup, lease, index, attempts, timeline)
        episode = await attempt.run()
        if episode.status in GRADED or attempt.is_hopeless:
            break
    episode.spans.extend(timeline.spans)
    return _within_limits(episode)


def _within_limits(episode: Episode) -> Episode:
    """An episode that the broker could not take becomes an error, and is not played again."""
    try:
        check_size("the episode", episode.ByteSize(), MAX_EPISODE_BYTES)
    except OverLimit as error:
        return Episode(
            group=episode.group,
            index=episode.index,
            status=Episode.STATUS_ERROR,
            error=f"it cannot be stored: {error}",
            messages_json="[]",
            turns=episode.turns,
            attempts=episode.attempts,
        )
    return episode


class _Attempt:
    def __init__(
        self, setup: EpisodeSetup, lease: Lease, index: int, attempts: int, timeline: Timeline
    ) -> None:
        config = setup.config
        self._setup = setup
        self._lease = lease
        self._limits = config.rollout_of(setup.environment)
        self._episode = Episode(group=lease.hold.group, index=index, attempts=attempts)
        self._transcript = Transcript(setup.chat, self._limits.max_episode_tokens)
        self._environment = EnvironmentClient(setup.hosts, timeline, self._limits.episode_timeout)
        temperature = config.eval.temperature if lease.evaluation else None
        self._sampler = SamplerClient(
            setup.samplers,
            timeline,
            group=lease.hold.group,
            min_version=lease.version,
            temperature=config.rollout.temperature if temperature is None else temperature,
            seeds=np.random.default_rng([config.seed, lease.seed, index, attempts]),
        )
        self._dialogue: AgentAdapter | None = None
        self._reward = 0.0
        self._parts: dict[str, float] = defaultdict(float)
        self.is_hopeless = False
        """Whether another attempt, which has the same task and seed, would fail as this one did."""

    async def run(self) -> Episode:
        episode = self._episode
        try:
            reason = await self._play()
            await self._sampler.close()
            self._earn(await self._environment.finish(reason))
            episode.status, episode.reward = _STATUS[reason], self._reward
            episode.reward_parts.update(self._parts)
        except TimeoutError:
            episode.status = Episode.STATUS_TIMEOUT
            episode.error = f"not over after episode_timeout ({self._limits.episode_timeout:g} s)"
        except Exception as error:
            episode.status, episode.error = Episode.STATUS_ERROR, _describe(error)
            self.is_hopeless = isinstance(error, PromptTooLong)
            _log.warning(
                "episode %d of group %d failed: %s",
                episode.index,
                episode.group,
                episode.error,
                exc_info=not isinstance(error, grpc.aio.AioRpcError),
            )
        finally:
            await self._sampler.close()
            await self._environment.close()
        episode.segments.extend(segment.to_segment() for segment in self._transcript.segments)
        episode.messages_json = self._dialogue.messages_json() if self._dialogue else "[]"
        return episode

    async def _play(self) -> "Finish.Reason":
        dialogue, outcome = await self._begin()
        max_turns = turn_limit(self._limits.max_turns, outcome)
        while not (outcome.terminated or outcome.truncated):
            if self._episode.turns == max_turns:
                return Finish.REASON_MAX_TURNS
            if not await self._show_messages(dialogue):
                return Finish.REASON_TRUNCATED
            step = dialogue.act(await self._sample_reply())
            self._episode.counts.update(dialogue.counts)
            outcome = await self._environment.step(step)
            self._episode.turns += 1
            self._earn(outcome)
            dialogue.observe(outcome, last=self._episode.turns == max_turns)
        return Finish.REASON_COMPLETED if outcome.terminated else Finish.REASON_TRUNCATED

    async def _begin(self) -> tuple[AgentAdapter, Outcome]:
        setup, lease = self._setup, self._lease
        outcome = await self._environment.reset(
            Reset(
                environment=lease.environment,
                task_json=lease.task_json,
                group_id=lease.hold.group,
                pair_index=self._episode.index,
                seed=lease.seed,
            )
        )
        self._dialogue = AgentAdapter(
            setup.environment, setup.make_agent, lease.task_json, outcome, setup.chat.takes_tools
        )
        return self._dialogue, outcome

    def _earn(self, answer: Outcome | Result) -> None:
        self._reward += answer.reward
        for name, part in answer.reward_parts.items():
            self._parts[name] += part

    async def _show_messages(self, dialogue: AgentAdapter) -> bool:
        """Extends the transcript to the next reply. Returns False if there is no room for one."""
        messages = dialogue.messages()
        sizes = [len(message["content"]) for message in messages]
        # Tokenizing takes a hundred times the text's memory, so what cannot fit is not tried.
        if sum(sizes) > self._limits.max_episode_tokens * self._setup.chat.longest_token:
            return self._no_room(f"{sum(sizes):,} characters")
        if sum(sizes[-8:] if self._episode.turns else sizes) > _INLINE_CHARACTERS:
            tokens, continues = await asyncio.to_thread(
                self._transcript.new_tokens, messages, dialogue.tools
            )
        else:
            tokens, continues = self._transcript.new_tokens(messages, dialogue.tools)
        fits = self._transcript.add_prompt(messages, tokens, continues)
        return fits or self._no_room(f"{len(tokens)} tokens")

    def _no_room(self, size: str) -> bool:
        if self._episode.turns == 0:
            raise PromptTooLong(
                f"the first prompt has {size}, and rollout.max_episode_tokens is "
                f"{self._limits.max_episode_tokens}"
            )
        return False

    async def _sample_reply(self) -> str:
        segment = self._transcript.segments[-1]
        start = len(segment)
        max_tokens = min(self._limits.max_turn_tokens, self._transcript.room)
        self._environment.seconds_left -= await self._sampler.generate(segment, max_tokens)
        if self._environment.seconds_left <= 0:
            raise TimeoutError
        return self._transcript.read_reply(start)


def _describe(error: Exception) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        code = "" if error.code() == grpc.StatusCode.UNKNOWN else f"{error.code().name}: "
        text = f"{code}{error.details()}"
    else:
        text = f"{type(error).__name__}: {error}"
    return text[:1000].encode(errors="replace").decode()

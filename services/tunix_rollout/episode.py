"""Plays one episode, from the task to the reward.

`run_episode` connects an `AgentLoop`, or for an environment that calls the model itself a `ProgramLoop`,
to an environment and the samplers, and tries again after a failure. Whatever goes wrong ends this
episode alone, as an `error` or a `timeout`. A lost environment host is not the episode's failure, and
uses up none of its retries.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import grpc
import numpy as np

from tunix_common.agents import ModelAgent, ToolAgent
from tunix_common.agents.messages import Message
from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.config.pipeline import Sampling
from tunix_common.episodes import GRADED, SUSPECT_LOSSES
from tunix_common.protos.broker_pb2 import Lease
from tunix_common.protos.environment_pb2 import Finish, Outcome, Reset
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.rpc.limits import MAX_EPISODE_BYTES, OverLimit, check_size
from tunix_common.rpc.pool import Pool
from tunix_common.telemetry.timeline import Timeline
from tunix_common.user_code.conversion import to_json
from tunix_common.user_code.loading import load_arguments, load_object
from tunix_rollout.agent_adapter import AgentAdapter
from tunix_rollout.agent_loop import AgentLoop, EpisodeLoop
from tunix_rollout.agent_thread import AgentHung, AgentThread, CallAgent, call_directly
from tunix_rollout.api_replies import ApiModel, ApiReplies
from tunix_rollout.clients.environment import EnvironmentClient, HostLost, OutOfTime
from tunix_rollout.clients.sampler import SamplerClient, Samplers, SamplerStreams
from tunix_rollout.demonstrations import Demonstrator, Unfit
from tunix_rollout.program_loop import ProgramLoop, ProgramSettings
from tunix_rollout.tokens.reply_tree import (
    GrowingSegment,
    IsOver,
    NoRoom,
    Replies,
    ReplyNode,
    ReplyTree,
    write_tools,
)

if TYPE_CHECKING:  # An evaluation through an API loads no tokenizer.
    from tunix_rollout.tokens.chat import Chat

_STATUS = {
    Finish.REASON_COMPLETED: Episode.STATUS_COMPLETED,
    Finish.REASON_MAX_TURNS: Episode.STATUS_MAX_TURNS,
    Finish.REASON_TRUNCATED: Episode.STATUS_TRUNCATED,
}
# A message that is longer than any context is stored only in part.
_STORED_CHARACTERS = 1_000_000

_log = logging.getLogger(__name__)


class PromptTooLong(Exception):
    """The task leaves the model no room to reply."""


@dataclass(frozen=True)
class EpisodeSetup:
    """What all of a worker's episodes in one environment share."""

    config: RunConfig
    environment: EnvironmentConfig
    make_agent: Callable[[], Any]
    chat: "Chat | ApiModel"
    hosts: Pool
    samplers: Samplers

    @functools.cached_property
    def agent_is_built_in(self) -> bool:
        """Such an agent never blocks, and is spared the cost of a thread."""
        agent = self.environment.agent
        return load_object(agent.cls) in (ModelAgent, ToolAgent) and not load_arguments(agent.args)

    @functools.cached_property
    def demonstrator(self) -> Demonstrator:
        assert not isinstance(self.chat, ApiModel)
        return Demonstrator(self.config, self.environment, self.chat)


async def run_episode(setup: EpisodeSetup, lease: Lease, index: int, timeline: Timeline) -> Episode:
    """Plays the episode, again after a failure while it has retries left that could help.

    Raises HostLost once it has lost so many hosts that the broker should look for the cause.
    """
    if setup.config.is_supervised and not lease.evaluation:
        return await _demonstrate(setup, lease, index)
    attempts, lost_hosts = 1, 0
    while True:
        attempt = _Attempt(setup, lease, index, attempts, timeline)
        try:
            episode = await attempt.run()
        except HostLost:
            lost_hosts += 1
            if lease.suspect or lost_hosts == SUSPECT_LOSSES:
                raise
            continue
        has_retries = attempts <= setup.config.rollout.retries
        if episode.status in GRADED or attempt.is_hopeless or not has_retries:
            break
        attempts += 1
    episode.spans.extend(timeline.spans)
    return _within_limits(episode)


async def _demonstrate(setup: EpisodeSetup, lease: Lease, index: int) -> Episode:
    """The lease's task is a demonstration, which needs no environment and no sampler."""
    try:
        episode = await asyncio.to_thread(setup.demonstrator.render, lease.task_json, lease.version)
    except Exception as error:
        cause = str(error) if isinstance(error, Unfit) else describe_error(error)
        said = f"{setup.environment.demonstrations}, {cause}"[:1000]
        episode = Episode(status=Episode.STATUS_ERROR, error=said, messages_json="[]", attempts=1)
    episode.group, episode.index = lease.hold.group, index
    return _within_limits(episode)


class _Attempt:
    """One try at an episode, with streams of its own to an environment and a sampler."""

    def __init__(
        self, setup: EpisodeSetup, lease: Lease, index: int, attempts: int, timeline: Timeline
    ) -> None:
        config = setup.config
        self._setup = setup
        self._lease = lease
        self._timeline = timeline
        self._limits = limits = config.rollout_of(setup.environment)
        self._episode = Episode(
            group=lease.hold.group, index=index, attempts=attempts, messages_json="[]"
        )
        self._environment = EnvironmentClient(setup.hosts, timeline, limits.episode_timeout)
        self._sampling = config.eval_sampling if lease.evaluation else Sampling(limits.temperature)
        self._sampler = SamplerStreams(
            functools.partial(
                SamplerClient,
                setup.samplers,
                timeline,
                group=lease.hold.group,
                min_version=lease.version,
                sampling=self._sampling,
                seeds=np.random.default_rng([config.seed, lease.seed, index, attempts]),
                records_routes=config.train.router_replay and not lease.evaluation,
            )
        )
        self._charged_until = 0.0
        self._thread = None if setup.agent_is_built_in else AgentThread(limits.episode_timeout)
        self._call: CallAgent = self._thread.call if self._thread else call_directly
        self.is_hopeless = False
        """Whether another attempt, which has the same task and seed, would fail as this one did."""

    async def run(self) -> Episode:
        episode, limit = self._episode, f"episode_timeout ({self._limits.episode_timeout:g} s)"
        try:
            await self._play()
        except HostLost:
            raise
        except OutOfTime:
            episode.status, episode.error = Episode.STATUS_TIMEOUT, f"not over after {limit}"
        except AgentHung as function:
            episode.status = Episode.STATUS_TIMEOUT
            episode.error = f"the agent was still in {function} after {limit}"
        except Exception as error:
            episode.status, episode.error = Episode.STATUS_ERROR, describe_error(error)
            self.is_hopeless = isinstance(error, PromptTooLong)
            _log.warning(
                "episode %d of group %d failed, on the task %.200s of `%s`: %s",
                episode.index,
                episode.group,
                self._lease.task_json,
                self._setup.environment.name,
                episode.error,
                exc_info=not isinstance(error, grpc.aio.AioRpcError),
            )
        finally:
            if self._thread:
                self._thread.close()
            await self._sampler.close()
            await self._environment.close()
        return episode

    async def _play(self) -> None:
        setup, lease, limits, episode = self._setup, self._lease, self._limits, self._episode
        first = await self._environment.reset(
            Reset(
                environment=lease.environment,
                group_id=lease.hold.group,
                pair_index=episode.index,
                seed=lease.seed,
                group_size=setup.config.eval.samples if lease.evaluation else limits.group_size,
                policy_version=lease.version,
            ),
            task_json=lambda: lease.task_json,
        )
        tree = self._new_tree()
        loop: AgentLoop | ProgramLoop
        if first.calls_model:
            chat = setup.chat
            settings = ProgramSettings(
                limits, self._sampling.temperature, chat.takes_tools, chat.call_format
            )
            loop = ProgramLoop(self._environment, tree, self._new_tree(), settings)
        else:
            agent = await self._call(lambda: self._new_agent(first))
            loop = AgentLoop(agent, self._environment, tree, first, limits.max_turns, self._call)
        try:
            await self._take_turns(loop)
            await self._sampler.close()  # Grading may take long, and needs no sampler.
            await loop.finish()
        except Exception:
            await self._record(loop, tree)
            raise
        await self._record(loop, tree)
        assert loop.ending is not None
        episode.status, episode.reward = _STATUS[loop.ending], loop.reward
        episode.reward_parts.update(loop.reward_parts)

    def _new_tree(self) -> Replies:
        if isinstance(chat := self._setup.chat, ApiModel):
            return ApiReplies(chat, self._limits, self._sampling, self._timeline)
        return ReplyTree(
            chat,
            self._generate,
            max_tokens=self._limits.max_episode_tokens,
            max_reply_tokens=self._limits.max_turn_tokens,
            rerender=self._limits.rerender,
            stops=self._limits.stop,
        )

    def _new_agent(self, first: Outcome) -> AgentAdapter:
        setup, task_json = self._setup, self._lease.task_json
        takes_tools, call_format = setup.chat.takes_tools, setup.chat.call_format
        return AgentAdapter(
            setup.environment, setup.make_agent, task_json, first, takes_tools, call_format
        )

    async def _take_turns(self, loop: AgentLoop | ProgramLoop) -> None:
        try:
            if isinstance(loop, ProgramLoop):
                return await loop.run()
            while loop.ending is None:
                await loop.take_turn()
        except NoRoom as size:
            if loop.turns == 0:
                raise PromptTooLong(
                    f"the first prompt has {size}, and rollout.max_episode_tokens is "
                    f"{self._limits.max_episode_tokens}"
                ) from None

    async def _generate(
        self, segment: GrowingSegment, max_tokens: int, is_over: IsOver | None
    ) -> None:
        """Generating counts toward `episode_timeout`, and once for replies that overlap."""
        seconds = await self._sampler.generate(segment, max_tokens, is_over)
        now = time.monotonic()
        self._environment.seconds_left -= min(seconds, now - self._charged_until)
        self._charged_until = now
        if self._environment.seconds_left <= 0:
            raise OutOfTime

    async def _record(self, loop: EpisodeLoop, tree: Replies) -> None:
        """Writes down what was played, whether or not it was played to the end."""
        episode = self._episode
        episode.turns, episode.answer = loop.turns, loop.answer_given
        if isinstance(tree, ReplyTree):
            tree.write_replies(episode)
        episode.counts.update(loop.counts)
        episode.tool_errors.update(self._environment.tool_errors)
        for reply in tree.replies:
            if reply.cut_off:
                episode.cut_off_by[self._limit_reached_by(reply)] += 1
        # The messages are the agent's own objects. If it has spoilt them, the episode goes without.
        with contextlib.suppress(Exception):
            write_tools(episode, tree)
            messages = await loop.messages()
            episode.messages_json = to_json([_shortened(message) for message in messages])
            if isinstance(tree, ReplyTree):
                tree.write_rewritten_prompts(episode, messages)

    def _limit_reached_by(self, reply: ReplyNode) -> str:
        if reply.end - reply.start >= self._limits.max_turn_tokens:
            return "max_turn_tokens"
        if reply.end >= self._limits.max_episode_tokens:
            return "max_episode_tokens"
        return "the program's max_tokens"


def _shortened(message: Message) -> Message:
    if (extra := len(message["content"]) - _STORED_CHARACTERS) <= 0:
        return message
    return message | {"content": f"{message['content'][:-extra]}[{extra:,} more characters]"}


def _within_limits(episode: Episode) -> Episode:
    """An episode that the broker could not take becomes an error, and is not played again.

    Routes through the experts give way first, since the trainer can do without them.
    """
    size = episode.ByteSize()
    for segment in reversed(episode.segments):
        if size > MAX_EPISODE_BYTES:
            size -= len(segment.routes)
            segment.ClearField("routes")
    try:
        check_size("the episode", size, MAX_EPISODE_BYTES)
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


def describe_error(error: Exception) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        code = "" if error.code() == grpc.StatusCode.UNKNOWN else f"{error.code().name}: "
        text = f"{code}{error.details()}"
    else:
        text = f"{type(error).__name__}: {error}"
    return text[:1000].encode(errors="replace").decode()

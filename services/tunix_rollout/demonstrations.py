"""Turns a demonstration into an episode, with the tokens that playing it would have given.

It drives the same reply tree as an agent does, and only stands in for the sampler: where the model
would reply, the demonstration's reply is written. So the assistant's tokens are the trained ones, and
every prompt is the one that the model will later be shown.
"""

import asyncio
import functools
import json
import sys
from typing import TYPE_CHECKING

import jinja2

from tunix_common.agents import ToolAgent
from tunix_common.agents.messages import Message, with_system_text
from tunix_common.agents.parsers import DEFAULT_FORMAT, FORMATS, describe_tools
from tunix_common.agents.reasoning import END_THINK, THINK, ends_open_thought
from tunix_common.agents.tool import settle_format
from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.demonstrations import Turn, turns
from tunix_common.errors import InputError
from tunix_common.protos.episode_pb2 import Episode
from tunix_common.rpc.arrays import pack_floats, pack_ints, unpack_ints
from tunix_common.user_code.conversion import to_json, to_text
from tunix_rollout.agent_adapter import load_agent
from tunix_rollout.tokens.reply_tree import (
    GrowingSegment,
    IsOver,
    ReplyTree,
    cut_at_stop,
    write_tools,
)

if TYPE_CHECKING:  # An evaluation through an API loads no tokenizer.
    from tunix_rollout.tokens.chat import Chat


class Unfit(Exception):
    """A demonstration that cannot be trained. The message begins with its row."""

    def __init__(self, origin: str, problem: str, tokens: int = 0) -> None:
        super().__init__(f"{origin}: {problem}")
        self.tokens = tokens
        """The length of its longest segment, if that is the problem."""


class Demonstrator:
    """Renders one environment's demonstrations. Several threads may use it at once."""

    def __init__(self, config: RunConfig, environment: EnvironmentConfig, chat: "Chat") -> None:
        self._chat = chat
        self._limits = config.rollout_of(environment)
        self._call_format = chat.call_format
        # If the environment names an agent, tools are described and called in that agent's way.
        agent = load_agent(environment)()
        if isinstance(agent, ToolAgent):
            self._call_format = settle_format(agent, chat.call_format)
        usual = functools.partial(
            describe_tools, syntax=FORMATS[self._call_format or DEFAULT_FORMAT]
        )
        self._describe_tools = getattr(agent, "describe_tools", usual)

    def render(self, task_json: str, version: int = 0) -> Episode:
        """Blocks, and may raise Unfit. The replies are marked as sampled at this version."""
        row, limit = json.loads(task_json), self._limits.max_episode_tokens
        shown = [self._with_tools_described(turn) for turn in turns(row)]
        too_long = f"and rollout.max_episode_tokens is {limit:,}"
        # Tokenizing takes a hundred times the text's memory, so what cannot fit is not tried.
        characters = max(sum(len(m["content"]) for m in [*t.prompt, t.reply]) for t in shown)
        if characters > limit * self._chat.longest_token:
            raise Unfit(row["origin"], f"it has {characters:,} characters, {too_long}")
        try:
            episode = asyncio.run(self._play(shown, version))
        except (InputError, jinja2.TemplateError, TypeError, ValueError) as error:
            raise Unfit(row["origin"], str(error)) from error
        if (tokens := max(reply.end for reply in episode.replies)) > limit:
            raise Unfit(row["origin"], f"it has {tokens:,} tokens, {too_long}", tokens)
        return episode

    def _with_tools_described(self, turn: Turn) -> Turn:
        if not turn.tools or self._chat.takes_tools:
            return turn
        text = self._describe_tools(turn.tools)
        return turn._replace(prompt=with_system_text(turn.prompt, text), tools=[])

    async def _play(self, shown: list[Turn], version: int) -> Episode:
        async def write_reply(segment: GrowingSegment, room: int, is_over: IsOver | None) -> None:
            tokens = self._reply_tokens(shown[len(tree.replies)], segment)
            count = len(tokens)
            segment.add_sampled(
                pack_ints(tokens), pack_floats([0] * count), pack_ints([version] * count)
            )

        # The limits on a reply and on turns are for sampling. `render` checks the whole length.
        tree = ReplyTree(
            self._chat,
            write_reply,
            max_tokens=sys.maxsize,
            max_reply_tokens=sys.maxsize,
            rerender=self._limits.rerender,
            stops=self._limits.stop,
        )
        for turn in shown:
            if turn.parent is not None:
                # The prompt may hold that reply with its calls or its reasoning set apart.
                parent = tree.replies[turn.parent]
                parent.given = next(iter(turn.prompt[parent.position :]), None)
            await tree.sample(turn.prompt, turn.tools)
        messages = [*shown[-1].prompt, shown[-1].reply]
        episode = Episode(
            status=Episode.STATUS_COMPLETED,
            reward=0,
            turns=len(shown),
            attempts=1,
            messages_json=to_json(messages),
        )
        tree.write_replies(episode)
        tree.write_rewritten_prompts(episode, messages)
        write_tools(episode, tree)
        return episode

    def _reply_tokens(self, turn: Turn, segment: GrowingSegment) -> list[int]:
        chat = self._chat
        in_thought = chat.opens_thought(unpack_ints(segment.tokens()).tolist())
        reply = turn.reply | {"content": _with_thought(turn.reply, in_thought)}
        tokens = chat.reply(reply, self._call_format, has_tools=bool(turn.tools))
        if self._limits.stop:
            said, stop = cut_at_stop(text := chat.decode(tokens), (), self._limits.stop)
            if text[len(said) :].strip():
                raise InputError(f"a reply goes on after `{stop}`, at which rollout.stop ends it")
        return tokens if turn.cut_off else [*tokens, chat.end_token]


def _with_thought(reply: Message, in_thought: bool) -> str:
    """The reply's text, reasoning first. With `in_thought`, the prompt has opened the think block."""
    text: str = reply["content"]
    if reasoning := to_text(reply.get("reasoning_content") or reply.get("reasoning")):
        text = f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n{text}"
    if not in_thought or ends_open_thought(text):
        return text
    if text.lstrip().startswith(THINK):
        return text.lstrip().removeprefix(THINK).removeprefix("\n")
    return f"\n{END_THINK}\n\n{text}"

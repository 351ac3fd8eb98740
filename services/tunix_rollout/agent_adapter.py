"""An agent's side of one episode: what the model is shown, and what its replies become."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from tunix_common.agents import ModelAgent
from tunix_common.config import EnvironmentConfig
from tunix_common.environments.styles import batched_observation, batched_task
from tunix_common.errors import InputError
from tunix_common.protos.environment_pb2 import Outcome, Step
from tunix_common.rpc.limits import parse_json
from tunix_common.rpc.values import decode_observation, encode_action
from tunix_common.user_code.conversion import to_json, to_text
from tunix_common.user_code.loading import load_arguments, load_object

Message = dict[str, Any]

# A message that is longer than any context is stored only in part.
_STORED_CHARACTERS = 1_000_000
_TOOL_ENVIRONMENT = "tunix_common.environments:ToolEnvironment"


def load_agent(config: EnvironmentConfig) -> Callable[[], Any]:
    """Returns a function that makes one episode's agent."""
    cls, args = load_object(config.agent.cls), config.agent.args
    if cls is ModelAgent and config.cls == _TOOL_ENVIRONMENT and _has_tools(config):
        raise InputError(
            f"The environment `{config.name}` has tools, which its agent would never call. "
            'Give it `agent: {class: "tunix_common.agents:ToolAgent"}`.'
        )
    code = load_arguments(args)
    # Tunix always passes a system prompt, so its users' agents may require one.
    parameter = inspect.signature(cls).parameters.get("system_prompt")
    if parameter and parameter.default is parameter.empty:
        args = {"system_prompt": ""} | args

    def make_agent() -> Any:
        return cls(**copy.deepcopy(args) | code)

    try:
        make_agent().reset()
    except Exception as error:
        raise InputError(f"The agent of `{config.name}` cannot be built: {error}") from error
    return make_agent


def _has_tools(config: EnvironmentConfig) -> bool:
    return bool(config.args.get("tools") or config.args.get("tool_map"))


def turn_limit(max_turns: int, first: Outcome) -> int:
    """The run's limit, or the one in the environment's first answer if that is lower."""
    return min(max_turns, first.max_steps) if first.max_steps > 0 else max_turns


class AgentAdapter:
    def __init__(
        self,
        config: EnvironmentConfig,
        make_agent: Callable[[], Any],
        task_json: str,
        first: Outcome,
        takes_tools: bool,
    ) -> None:
        """`takes_tools` is whether the chat template has a place for tool schemas."""
        self._task = parse_json(task_json)
        self._tunix_style = config.task_style == "tunix"
        self._agent = agent = make_agent()
        agent.reset()
        agent.trajectory.task = batched_task(self._task) if self._tunix_style else self._task
        self.tools: list[Message] = []
        """The schemas to pass to the chat template."""
        self._tools_text = ""
        if hasattr(agent, "describe_tools"):
            announced = [parse_json(schema) for schema in first.tool_schemas_json]
            agent.tool_schemas = getattr(agent, "tool_schemas", None) or announced
            if takes_tools:
                self.tools = agent.tool_schemas
            elif agent.tool_schemas:
                self._tools_text = agent.describe_tools(agent.tool_schemas)
        self._update(first, 0.0, last=False)

    @property
    def counts(self) -> dict[str, int]:
        counts = getattr(self._agent.trajectory, "counts", {})
        return {to_text(name): int(count) for name, count in counts.items()}

    def messages(self) -> list[Message]:
        messages = [
            message if type(message.get("content")) is str else _with_text(message)
            for message in self._agent.chat_completions
        ]
        if not self._tools_text:
            return messages
        if messages and messages[0]["role"] == "system":
            content = f"{messages[0]['content']}\n\n{self._tools_text}"
            return [messages[0] | {"content": content}, *messages[1:]]
        return [{"role": "system", "content": self._tools_text}, *messages]

    def messages_json(self) -> str:
        """The messages for the run's record. An agent that has spoilt them leaves none."""
        try:
            return to_json([_shortened(message) for message in self.messages()])
        except Exception:
            return "[]"

    def act(self, reply: str) -> Step:
        return encode_action(self._agent.update_from_model(reply).action)

    def observe(self, outcome: Outcome, last: bool) -> None:
        """`last` is whether the turn limit has been reached."""
        self._update(outcome, outcome.reward, last)
        self._agent.trajectory.reward += outcome.reward

    def _update(self, outcome: Outcome, reward: float, last: bool) -> None:
        observation = decode_observation(outcome)
        if self._tunix_style:
            observation = batched_observation(observation, self._task)
        done = outcome.terminated or outcome.truncated or last
        self._agent.update_from_env(
            observation, reward, done, parse_json(outcome.info_json or "{}")
        )


def _with_text(message: Message) -> Message:
    content: Any = message.get("content")
    if getattr(content, "shape", None) == (1,):
        content = content.item()
    return message | {"content": to_text(content)}


def _shortened(message: Message) -> Message:
    if (extra := len(message["content"]) - _STORED_CHARACTERS) <= 0:
        return message
    return message | {"content": f"{message['content'][:-extra]}[{extra:,} more characters]"}

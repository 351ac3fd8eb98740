"""The class that an agent extends, and the simplest agent."""

import abc
import copy
from collections.abc import Mapping, Sequence
from typing import Any

from tunix_common.agents.messages import prompt_column, read_messages, unbatched
from tunix_common.agents.records import Action, Step, Trajectory
from tunix_common.user_code.conversion import to_json, to_text


class ConversationAgentBase(abc.ABC):
    """The base class of agents. An agent keeps the chat, and turns replies into actions.

    Each episode gets a new instance, in a rollout worker. The worker passes each observation to
    `update_from_env`, samples a reply to `chat_completions`, and passes that to
    `update_from_model`, whose action goes to the environment.

    A subclass must write `update_from_model`. To change what the model sees, it can override
    `_init_messages` and `_observation_to_messages`. It may also rewrite earlier messages, at the
    cost of a new segment, whose prompt is computed afresh.

    A subclass runs in a thread of its episode's own, so it may block.
    """

    _examples: Sequence[dict[str, Any]] = ()

    def __init__(self, system_prompt: str = "", *, examples: Sequence[dict[str, Any]] = ()) -> None:
        """`examples` are messages that follow the system prompt, such as a worked tool call."""
        messages = read_messages(examples) if examples else []
        if messages is None:
            raise ValueError(
                "`examples` must be a list of messages, each with `role` and `content`"
            )
        self.system_prompt = system_prompt
        self.step = 0
        """A counter for subclasses to keep. `reset` sets it to 0."""
        self._examples = messages
        self._trajectory = Trajectory()
        self._messages: list[dict[str, Any]] = []
        self._init_messages(system_prompt)

    @abc.abstractmethod
    def update_from_model(self, response: str, **kwargs: Any) -> Action:
        """Takes the model's reply, and returns the action for the environment.

        It must also append the reply to `_messages`, and a `Step` to `_trajectory.steps`.
        """

    @property
    def chat_completions(self) -> list[dict[str, Any]]:
        """The messages that the model is shown next."""
        return self._messages

    @property
    def trajectory(self) -> Trajectory:
        """The episode so far, with one `Step` for each reply."""
        return self._trajectory

    def get_current_step(self) -> Step | None:
        return self.trajectory.steps[-1] if self.trajectory.steps else None

    def reset(self) -> None:
        self.step = 0
        self._trajectory = Trajectory()
        self._init_messages(self.system_prompt)

    def update_from_env(
        self,
        observation: Any,
        reward: float,
        done: bool,
        info: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Records the environment's answer on the latest step, and adds it to the messages.

        It is also called with the first observation, before any step. An observation of None adds
        no message.
        """
        info = info or {}
        if step := self.get_current_step():
            step.observation, step.reward, step.done, step.info = observation, reward, done, info
        if observation is not None:
            self._observation_to_messages(observation, reward, done, info)

    def _init_messages(self, system_prompt: str) -> None:
        """Starts the chat, with the system prompt and the examples."""
        self._messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._messages += copy.deepcopy(self._examples)

    def _observation_to_messages(
        self, observation: Any, reward: float, done: bool, info: dict[str, Any]
    ) -> None:
        """Appends an observation to the chat, as a user message.

        Of a dict with `prompts`, `question` or `prompt`, only that value is shown, and it may be a
        list of messages. Any other value that is not text is shown as JSON.
        """
        if isinstance(observation, Mapping):
            prompt = self._prompt_in(observation)
            if prompt is not observation and (messages := read_messages(prompt)):
                self._messages += copy.deepcopy(messages)
                return
            observation = prompt
        if (text := to_text(observation)) not in ("", "{}") or not done:
            self._messages.append({"role": "user", "content": text})

    def _prompt_in(self, observation: Mapping[str, Any]) -> Any:
        if column := prompt_column(observation):
            return unbatched(observation[column])
        if observation and to_json(observation) == to_json(self.trajectory.task):
            raise ValueError(
                "the observation is the whole task, which would show the model its answer too. "
                f"Put the text for the model under `question`; the task has {', '.join(observation)}"
            )
        return observation


class ModelAgent(ConversationAgentBase):
    """The default agent: a plain chat, in which the text of each reply is the action."""

    def update_from_model(self, response: str, **kwargs: Any) -> Action:
        return record_reply(self, response, Action(response))


def record_reply(
    agent: ConversationAgentBase, response: str, action: Action, thought: str = ""
) -> Action:
    """Appends a reply to the agent's messages and trajectory, and returns `action`."""
    agent._messages.append({"role": "assistant", "content": response})
    # Steps share their copies of the messages that have not changed, or memory would be quadratic.
    earlier = step.chat_completions if (step := agent.get_current_step()) else []
    if agent._messages[: len(earlier)] != earlier:
        earlier = []
    shown = earlier + [dict(message) for message in agent._messages[len(earlier) :]]
    agent.trajectory.steps.append(Step(shown, thought, action, model_response=response))
    return action

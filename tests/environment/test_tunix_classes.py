"""Classes written as Tunix's users write them run with `task_style: tunix`."""

import copy

import gymnasium
import numpy as np
import pytest

from tests.support.scripted import reference
from tunix_common.agents import Action, ConversationAgentBase, Step, ToolAgent
from tunix_common.environments import BaseTaskEnv, EnvStepResult, TaskEnvironment, ToolEnvironment
from tunix_common.environments.styles import batched_task
from tunix_common.tools import BaseTool, ToolOutput


class Corridor(gymnasium.Env):
    closed = 0

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return np.int64(0), {}

    def step(self, action):
        self.place += action
        return np.int64(self.place), 0.5, self.place == self.length, self.place < 0, {}

    def close(self):
        Corridor.closed += 1


class Walk(BaseTaskEnv, Corridor):
    def __init__(self, entry, group_id=None, pair_index=None, max_steps=5):
        Corridor.__init__(self, entry["length"].item())
        self.task, self.max_steps = entry, max_steps
        self.place_in_run = f"{group_id} {pair_index}"

    def reset(self):
        Corridor.reset(self, seed=self.seed)
        return f"{self.place_in_run} {self.seed}", {}

    def step(self, action):
        place, reward, done, _, info = Corridor.step(self, action)
        return place, reward, done, info


class GymnasiumFirst(Corridor, BaseTaskEnv):
    def __init__(self, task, **kwargs):
        Corridor.__init__(self, task["length"].item())


class Walker(ConversationAgentBase):
    def __init__(self, system_prompt):
        super().__init__(system_prompt=system_prompt)

    def _observation_to_messages(self, observation, reward, done, info):
        self._messages.append({"role": "user", "content": f"{self.step}: {observation}"})

    def update_from_model(self, response, **kwargs):
        self._messages.append({"role": "assistant", "content": response})
        action = Action(action=int(response))
        self._trajectory.steps.append(
            Step(chat_completions=copy.deepcopy(self._messages), action=action)
        )
        self.step += 1
        return action


WALKER = {"task": {"length": 2}, "task_style": "tunix", "agent": {"class": reference(Walker)}}


async def test_a_class_that_overrides_reset_and_step_and_extends_gymnasium(run):
    played = await run(Walk, "1", "1", **WALKER)
    assert (played.status, played.reward) == ("completed", 1)
    assert played.said("user") == ["0: 3 1 11", "1: 1", "2: 2"]


@pytest.mark.parametrize(("move", "status"), [("2", "completed"), ("-1", "truncated")])
async def test_gymnasiums_five_values_say_how_the_episode_ended(run, move, status):
    assert (await run(GymnasiumFirst, move, **WALKER)).status == status


def test_a_second_base_class_is_closed_too():
    before = Corridor.closed
    Walk({"length": np.array([1])}).close()
    assert Corridor.closed == before + 1


class Doubler(BaseTool):
    """Doubles a number."""

    def get_json_schema(self):
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description},
        }

    def apply(self, **kwargs):
        return ToolOutput(name=self.name, output=str(2 * kwargs["n"]))


def matches(task, action):
    return float(action == task["answer"].item())


class Doubling(ToolEnvironment):
    def __init__(self, task, **kwargs):
        super().__init__(task=task, tool_map={"double": Doubler}, reward_fn=matches, **kwargs)

    def _step_impl(self, action):
        result = super()._step_impl(action)
        if result.done:
            result.reward += len(action[0]["function"]["arguments"]["response"])
        return result


class DoublingAgent(ToolAgent):
    def __init__(self, system_prompt):
        super().__init__(system_prompt, tool_parser_name="qwen", tool_map={"double": Doubler})


async def test_a_tool_environment_and_its_agent(run):
    played = await run(
        Doubling,
        '<tool_call>\n{"name": "double", "arguments": {"n": 21}}\n</tool_call>',
        "42",
        task={"question": "Twice 21?", "answer": "42"},
        task_style="tunix",
        agent={"class": reference(DoublingAgent), "args": {"system_prompt": "Be brief."}},
    )
    assert (played.status, played.reward) == ("completed", 1 + 2)
    assert (played.said("user"), played.said("tool")) == (["Twice 21?"], ["42"])
    assert played.said("system")[0].startswith("Be brief.\n\nTools:")
    assert played.said("system")[0].count("Doubles a number.") == 1


class Quiz(TaskEnvironment):
    def __init__(self, example, **kwargs):
        super().__init__(single_example=example, reward_fn=matches, **kwargs)


async def test_a_task_environment_takes_its_task_under_tunixs_name(run):
    played = await run(Quiz, "b", task={"prompts": "Say b", "answer": "b"}, task_style="tunix")
    assert (played.reward, played.said("user")) == (1, ["Say b"])


async def test_a_task_with_no_question_is_not_shown_with_its_answer(run):
    played = await run(Quiz, "b", task={"problem": "Say b", "answer": "b"}, task_style="tunix")
    assert played.status == "error"
    assert "under `question`; the task has problem, answer" in played.episode.error


@pytest.mark.parametrize(
    "value", [7, "007", None, [1, 2], [[1], [2, 3]], ["a", 1], {"k": 1}, 2**70]
)
def test_each_value_is_a_batch_of_one(value):
    assert batched_task({"v": value})["v"].tolist() == [value]


def test_from_dict_takes_what_is_not_an_argument_as_the_task():
    keys = {"question": "Q", "reward_fn": lambda task, action: len(action)}
    assert TaskEnvironment.from_dict(keys).step("ab") == ({}, 2, True, {"response": "ab"})
    env = ToolEnvironment.from_dict(keys | {"tool_map": {}, "max_steps": 4})
    assert (env.reset(), env.max_steps) == (({"question": "Q"}, {}), 4)


def test_step_counts_and_stops_at_max_steps():
    class Forever(BaseTaskEnv):
        def _step_impl(self, action):
            return EnvStepResult(observation=self.step_count, reward=0, done=False, info={})

    env = Forever.from_dict({"task": {"a": 1}, "max_steps": 2, "group_id": 5})
    assert [env.step("")[::2] for _ in range(2)] == [(1, False), (2, True)]
    assert (env.task, env.extra_kwargs) == ({"a": 1}, {"group_id": 5})


class Distributed(BaseTaskEnv):
    def __init__(self, word, bonus, group_index, num_generations, policy_version):
        super().__init__(max_steps=1, final_reward_fn=lambda: bonus)
        self.greeting = f"{word}: {group_index} of {num_generations}, at {policy_version}"

    def _initial_observation(self):
        return self.greeting

    def _step_impl(self, action):
        return EnvStepResult(None, 1, True)


@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_a_class_for_the_distributed_stack_gets_its_task_as_arguments(run, isolation):
    keys = {"args": {"word": "unused", "bonus": 0.5}, "isolation": isolation}
    played = await run(Distributed, "a", task={"word": "hi"}, task_style="tunix_dist", **keys)
    assert (played.reward, played.said("user")) == (1.5, ["hi: 1 of 8, at 0"])


def test_only_the_step_limit_marks_an_episode_as_truncated():
    class Stops(BaseTaskEnv):
        def _step_impl(self, action):
            return EnvStepResult(None, 0, action == "stop", {"own": 1})

    assert Stops().step("stop")[3] == {"own": 1}
    assert Stops().step("go on")[3] == {"own": 1, "truncated": True}

"""Each reply keeps its own reward and why it ended, and users' code can ask about the last one."""

import pytest

from tests.support.scripted import config_for, play_episode, reference
from tunix_common.agents import ModelAgent, last_reply
from tunix_common.environments import BaseTaskEnv, EnvStepResult, TaskEnvironment, ToolEnvironment
from tunix_common.protos.episode_pb2 import Reply

LIMITS = {"max_turn_tokens": 4, "max_turns": 3}


class Paying(BaseTaskEnv):
    """Pays a reply its tokens, or -1 if it was cut off. The final reward is a hundred times the last."""

    def __init__(self, task, **kwargs):
        super().__init__(task, max_steps=3, **kwargs)

    def _initial_observation(self):
        assert last_reply() is None
        return "c"

    def _step_impl(self, action):
        return EnvStepResult("c", -1 if last_reply().cut_off else last_reply().tokens, False)

    def final_reward_fn(self):
        return 100 * last_reply().tokens


class PayingAsync(Paying):
    async def _step_impl(self, action):
        return super()._step_impl(action)


class Counting(ModelAgent):
    def update_from_model(self, response):
        self.trajectory.counts.update(tokens=last_reply().tokens, cut_off=last_reply().cut_off)
        return super().update_from_model(response)


@pytest.mark.parametrize(
    ("cls", "isolation"), [(Paying, "thread"), (PayingAsync, "thread"), (Paying, "process")]
)
async def test_each_reply_has_its_reward_and_its_end(tmp_path, tiny_model, cls, isolation):
    agent = {"class": reference(Counting)}
    config = config_for(tmp_path, cls, LIMITS, agent=agent, isolation=isolation)
    episode = (await play_episode(config, tiny_model, ["a", "cccccc", "ccc"])).episode
    assert [(r.text, r.end - r.start, r.finish, r.reward) for r in episode.replies] == [
        ("a", 2, Reply.FINISH_STOP, 2),
        ("cccc", 4, Reply.FINISH_LENGTH, -1),
        ("ccc", 4, Reply.FINISH_STOP, 404),
    ]
    assert episode.reward == 405
    assert episode.counts == {"tokens": 10, "cut_off": 1}
    assert episode.cut_off_by == {"max_turn_tokens": 1}


def by_length(task, action):
    return last_reply().tokens


async def by_length_async(task, action):
    return last_reply().tokens


@pytest.mark.parametrize("cls", [TaskEnvironment, ToolEnvironment])
@pytest.mark.parametrize("function", [by_length, by_length_async])
async def test_a_reward_function_learns_the_length(tmp_path, tiny_model, cls, function):
    config = config_for(tmp_path, cls, LIMITS, args={"reward_fn": reference(function)})
    assert (await play_episode(config, tiny_model, ["cc"])).reward == 3


class Expecting(ModelAgent):
    def reset(self):
        assert last_reply() is None
        super().reset()


class FailingOnce(Paying):
    failed = False

    def final_reward_fn(self):
        failed, FailingOnce.failed = FailingOnce.failed, True
        return 1 / failed


async def test_a_retry_begins_with_no_reply(tmp_path, tiny_model):
    agent = {"class": reference(Expecting)}
    config = config_for(tmp_path, FailingOnce, LIMITS | {"retries": 1}, agent=agent)
    episode = (await play_episode(config, tiny_model, ["a"] * 3)).episode
    assert (episode.attempts, episode.reward, len(episode.replies)) == (2, 7, 3)


async def test_a_reply_ends_with_the_runs_stop_text_and_its_turn_is_closed(tmp_path, tiny_model):
    config = config_for(tmp_path, Paying, {"stop": "bc", "max_turns": 2})
    played = await play_episode(config, tiny_model, lambda text: "cc" if "b" in text else "cbcaaa")
    assert played.said("assistant") == ["cbc", "cc"] and played.sampled == ["cbccc<|end|>"]
    turn = "<|user|>c<|end|><|assistant|>"
    assert played.texts == [f"<s>{turn}cbc<|end|>{turn}cc<|end|>"]
    assert [reply.finish for reply in played.episode.replies] == [Reply.FINISH_STOP] * 2

"""A run of demonstrations: what it refuses before it starts, and which services it needs."""

import json
import re

import pytest

from tests.support.broker import HandBroker
from tests.support.demonstrations import conversation, write_sft_file
from tests.support.machines import tpus
from tests.support.runs import ENVIRONMENTS
from tunix_broker.tasks.inputs import read_inputs
from tunix_common.config import load_run_file
from tunix_common.errors import InputError
from tunix_console.local import demonstrations
from tunix_console.local.devices import choose_devices
from tunix_console.local.preflight import preflight
from tunix_console.local.processes import plan_processes

GOOD = conversation("?", "a")
SYSTEM = {"role": "system", "content": "b"}
EPISODE = {"status": "completed", "split": "train", "turns": 1, "attempts": 1}
ECHO = {"name": "echo", "class": f"{ENVIRONMENTS}:Echo"}


def said_by_preflight(run_file):
    said = []
    preflight(load_run_file(run_file), said.append)
    return said


def with_reply(**keys):
    return {"messages": [GOOD["messages"][0], {"role": "assistant", **keys}]}


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (conversation("?"), "has no assistant message to learn from. Its roles are `user`"),
        ({"messages": []}, "has no assistant message: `messages` must be a list"),
        ({"chat": GOOD["messages"]}, "has no `messages`, but chat. If one column"),
        ({"instruction": "a", "output": "b"}, "must first be joined into a list of messages"),
        ({"messages": [SYSTEM, {"from": "bing", "value": "a"}]}, "message 2 is `from` none of"),
        ({"messages": [SYSTEM, {"from": "function_call", "value": "{"}]}, "is not JSON"),
        (with_reply(function_call={"name": "f"}), "Write it as one of `tool_calls`"),
        ({"messages": [*GOOD["messages"], "a"]}, "message 3 needs a `role` and `content`"),
        ({"messages": GOOD["messages"][1:]}, "message 1, the assistant's, answers nothing"),
        (with_reply(content=None), "has neither `content` nor `tool_calls`"),
        (with_reply(content=None, refusal="No."), "Move its `refusal` to `content`"),
        (with_reply(content="a", function_call={"name": "f"}), "Write it as one of `tool_calls`"),
        (with_reply(content="a", weight=0), "since each has `weight: 0`"),
        (with_reply(content="a", weight=0.5), "a `weight` that is neither 0 nor 1"),
        (with_reply(tool_calls=[{"name": "f", "arguments": "{"}]), "arguments that are no object"),
        ({"system": "a", "messages": [SYSTEM, *GOOD["messages"]]}, "both a `system` and a system"),
        (with_reply(tool_calls=5), "`tool_calls` is not a list: 5"),
        (
            {"messages": [*GOOD["messages"], {"role": "Assistant", "content": "b"}]},
            "message 3 has the role `Assistant`",
        ),
        (GOOD | {"tools": ["f"]}, "`tools` must be a list of schemas"),
        (
            GOOD | EPISODE | {"replies": [{"message": 3, "text": "a"}]},
            "do not match its `messages`",
        ),
        (GOOD | EPISODE | {"replies": [3]}, "are not as `tunixctl episodes --json` prints them"),
    ],
)
def test_an_unfit_row_is_named_by_file_and_line(tiny_model, tmp_path, row, problem):
    config = load_run_file(write_sft_file(tmp_path, tiny_model, [GOOD, row]))
    with pytest.raises(InputError, match=rf"shown\.jsonl, line 2: .*{re.escape(problem)}"):
        read_inputs(config)


@pytest.mark.parametrize("for_a_process", [5000, pytest.param(5, marks=pytest.mark.slow)])
def test_all_that_do_not_fit_are_counted_with_the_limit_that_would_hold_them(
    tiny_model, tmp_path, monkeypatch, for_a_process
):
    monkeypatch.setattr(demonstrations, "_WORTH_A_PROCESS", for_a_process)
    rows = [conversation("?", "c" * length) for length in range(120, 135)]
    with pytest.raises(InputError) as refused:
        said_by_preflight(write_sft_file(tmp_path, tiny_model, rows))
    first, *named, more, cure = str(refused.value).splitlines()
    assert first == "12 of the 15 demonstrations of `shown` cannot be trained:"
    assert (
        "shown.jsonl, line 4: it has 129 tokens, and rollout.max_episode_tokens is 128" in named[0]
    )
    assert more == "  And 2 more." and cure.endswith("raise rollout.max_episode_tokens to 140.")


def test_failed_episodes_are_left_out_and_held_out_ones_are_pointed_out(tiny_model, tmp_path):
    failed = conversation("?") | EPISODE | {"status": "error"}
    rows = [failed, GOOD | EPISODE | {"split": "eval"}, GOOD | EPISODE, failed]
    assert said_by_preflight(write_sft_file(tmp_path, tiny_model, rows))[0] == (
        "shown: 2 demonstrations (episodes left out, as they failed or have no reply: 2; "
        "episodes of held-out tasks, which this run will train on: 1)"
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train": {"algorithm": "grpo"}}, "`demonstrations` need `algorithm: sft`, and cannot be"),
        ({"others": [ECHO | {"tasks": "t.jsonl"}]}, "echo: `algorithm: sft` learns only from"),
        ({"others": [{"name": "e", "eval_tasks": "t.jsonl"}]}, "give either `class` or `address`"),
        ({"environments": [ECHO | {"eval_tasks": "t.jsonl"}]}, "none has `demonstrations`"),
    ],
)
def test_demonstrations_and_rewards_are_not_mixed(tiny_model, tmp_path, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_run_file(write_sft_file(tmp_path, tiny_model, [GOOD], **keys))


def test_a_key_that_would_be_ignored_is_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"train\.kl: `algorithm: sft` has no rewards"):
        said_by_preflight(write_sft_file(tmp_path, tiny_model, [GOOD], train={"kl": 0.1}))


def test_an_rl_environment_is_only_scored_and_the_user_is_told(tiny_model, tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps({"id": 1}))
    others = [ECHO | {"tasks": "t.jsonl", "eval_tasks": "t.jsonl"}]
    run_file = write_sft_file(tmp_path, tiny_model, [GOOD], others, rollout={"temperature": 0.5})
    config = load_run_file(run_file)
    inputs = read_inputs(config)
    assert (list(inputs.tasks), list(inputs.eval_tasks)) == (["shown"], ["echo"])
    assert any("the `tasks` of echo are not played" in line for line in said_by_preflight(run_file))
    assert (config.rollout.temperature, config.eval_sampling.temperature) == (1, 0.5)
    assert "sampler" in [process.service for process in plan_processes(config, run_file, [])]


def test_a_judge_is_not_asked_about_demonstrations(tiny_model, tmp_path):
    (tmp_path / "judge.py").write_text("def rank(task, episodes): return [0] * len(episodes)")
    shown = ECHO | {"demonstrations": "shown.jsonl", "judge": "judge.py:rank"}
    run_file = write_sft_file(tmp_path, tiny_model, [GOOD], environments=[shown])
    broker = HandBroker(load_run_file(run_file))
    broker.finish(0, [0])
    assert broker.store.groups_in(1) == [0]


def test_demonstrations_alone_start_no_sampler_and_the_trainer_has_every_chip(tiny_model, tmp_path):
    config = load_run_file(run_file := write_sft_file(tmp_path, tiny_model, [GOOD]))
    on_tpus = choose_devices(config, tpus(tmp_path, "v6e", 4), {})
    assert on_tpus.trainer == {"JAX_PLATFORMS": "tpu,cpu"}
    for layout in (None, on_tpus):
        processes = plan_processes(config, run_file, [], layout)
        assert [process.service for process in processes] == ["trainer", "broker", "rollout"]

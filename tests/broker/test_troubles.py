"""What goes wrong is counted by cause, and shown without anyone opening a log."""

import io
import json

import pytest
from rich.console import Console

from tests.support.broker import HandBroker
from tests.support.episodes import make_episode
from tests.support.peers import Broker, Trainer, Worker
from tests.support.runs import make_config
from tunix_broker.metrics.troubles import count_troubles
from tunix_broker.monitoring.status import read_status
from tunix_common.protos.broker_pb2 import WatchResponse
from tunix_console.views.overview import overview
from tunix_console.views.progress import Progress, describe_score, describe_troubles


def test_a_step_and_the_summary_count_each_trouble_by_cause(tiny_model, tmp_path):
    pipeline = {"groups_per_step": 1, "max_staleness": 0}
    config = make_config(tmp_path, tiny_model, rollout={"group_size": 2}, pipeline=pipeline)
    broker = HandBroker(config)
    progress = Progress(config, Console(file=(printed := io.StringIO()), soft_wrap=True))
    broker.finish(0, [None, 1])
    for index in range(2):
        episode = make_episode(1, index, index)
        episode.tool_errors["search: KeyError"] = 3
        episode.cut_off_by["max_turn_tokens"] = 1
        broker.submit(episode)
    broker.take()
    broker.finish(2, [None, None])

    line = broker.store.reports.step_metrics(1)
    assert line["troubles"] == {
        "failed_groups": {"error: it broke": 1},
        "failed_episodes": {"error: it broke": 1},
        "tool_errors": {"search: KeyError": 6},
        "cut_off_by": {"max_turn_tokens": 2},
    }
    progress._show_step(json.loads(json.dumps(line)) | {"cut_off_replies": 1})
    step, *warnings = printed.getvalue().splitlines()
    assert step.endswith(
        "by max_turn_tokens, 1 failed group, 1 failed episode, 6 failed tool calls"
    )
    assert warnings == [
        "warning: 1 failed group: error: it broke",
        "warning: 6 failed tool calls: search: KeyError",
    ]
    assert list(describe_troubles(count_troubles(broker.store.reports.troubled_since(0)))) == [
        *("2 failed groups in training:", "  2 x error: it broke"),
        *("3 failed episodes in training:", "  3 x error: it broke"),
        *("6 failed tool calls in training:", "  6 x search: KeyError"),
        *("2 cut-off replies in training:", "  2 x max_turn_tokens"),
    ]
    Console(file=printed, width=200).print(overview(read_status(broker.store)))
    assert "6 failed tool calls since step 1:\n  6 x search: KeyError" in printed.getvalue()


def test_rare_causes_are_counted_together():
    failed = {"reward": None, "status": "error", "group_failure": None, "troubles": None}
    causes = count_troubles(failed | {"error": n} for n in range(100))["failed_episodes"]
    assert (len(causes), causes["other causes"]) == (6, 95)


@pytest.mark.parametrize(("step", "published"), [(0, 0), (1, None), (2, 2)])
def test_an_evaluation_with_no_graded_episode_says_why(tiny_model, tmp_path, step, published):
    """The first and the last fail the run. One in between does not stop the training."""
    sections = {"pipeline": {"groups_per_step": 1, "max_staleness": 0}, "eval": {"every": 1}}
    broker = Broker(make_config(tmp_path, tiny_model, eval_tasks=2, train={"steps": 2}, **sections))
    worker, trainer = Worker(broker), Trainer(broker)
    while broker.progress.state == WatchResponse.STATE_RUNNING:
        lease = worker.leases[min(worker.leases)]
        worker.finish(lease.hold.group, fail=lease.evaluation and lease.version == step)
        trainer.work()
    score = broker.store.reports.last_metrics("evaluations", 3)[step]
    assert describe_score(score) == "no episode was graded; 2 x error: it broke"
    if published is None:
        assert broker.progress.state == WatchResponse.STATE_FINISHED
    else:
        assert "was graded:\n  2 x error: it broke" in broker.progress.reason
        assert broker.progress.state == WatchResponse.STATE_FAILED
        assert broker.store.saved_step() == published


def test_a_run_that_fails_before_its_first_step_names_its_broken_tool(tiny_model, tmp_path):
    config = make_config(tmp_path, tiny_model)
    broker = HandBroker(config)
    episode = make_episode(0, 0, 0.0)
    episode.tool_errors["search: KeyError"] = 1
    broker.submit(episode)
    broker.store.commit()
    progress = Progress(config, Console(file=(printed := io.StringIO())))
    progress.show(WatchResponse(state=WatchResponse.STATE_FAILED))
    assert printed.getvalue() == "warning: 1 failed tool call: search: KeyError\n"


def test_a_failed_group_is_named_while_its_step_is_still_open(tiny_model, tmp_path, monkeypatch):
    config = make_config(tmp_path, tiny_model, rollout={"group_size": 2})
    broker = HandBroker(config)
    progress = Progress(config, Console(file=(printed := io.StringIO())))
    broker.finish(0, [None, None])
    broker.store.commit()
    monkeypatch.setattr("tunix_console.views.progress._SIGN_OF_LIFE_SECONDS", 0)
    for _ in range(2):
        progress.show(WatchResponse(state=WatchResponse.STATE_RUNNING))
    assert printed.getvalue() == "warning: 1 failed group: error: it broke\n"

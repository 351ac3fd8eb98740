"""Which checkpoints a run keeps, and which one `--step` names."""

import pytest

from tests.support.peers import Broker, Trainer, Worker
from tests.support.runs import make_config
from tunix_common.errors import InputError
from tunix_console.local.checkpoints import find_checkpoint


@pytest.fixture
def trained(tiny_model, tmp_path):
    """Takes a step and saves for each score after the first. None leaves its evaluation running."""

    def trained(scores, **train):
        config = make_config(
            tmp_path,
            tiny_model,
            eval_tasks=1,
            eval={"every": 1},
            rollout={"group_size": 2},
            pipeline={"groups_per_step": 1, "max_staleness": 0},
            train={"steps": 20} | train,
        )
        broker = Broker(config)
        worker, trainer = Worker(broker), Trainer(broker)
        for step, score in enumerate(scores):
            groups = {g.evaluation: g.id for g in broker.store.running_groups()}
            if step:
                worker.finish(groups[None])
                trainer.work()
                trainer.save()
                groups = {g.evaluation: g.id for g in broker.store.running_groups()}
            if score is not None:
                worker.submit(worker.leases.pop(groups[step]), 0, score)
        return broker

    return trained


def kept(broker):
    return [checkpoint.step for checkpoint in broker.run.fencing.checkpoints]


@pytest.mark.parametrize(
    ("scores", "train", "expected"),
    [
        ([0, 0.2, 0.9, 0.5, 0.4, 0.3], {}, [2, 4, 5]),
        ([0, 0.2, 0.9, 0.5, 0.4, 0.3], {"keep_best": False}, [4, 5]),
        ([0, 0.9, 0.9, 0.5, 0.4, 0.3], {"keep_checkpoints": 1}, [2, 5]),
        ([1, 0.5, 0.2, 0.1, 0.1], {}, [1, 3, 4]),
        ([0, 0.5, None, None, None, None], {}, [1, 2, 4, 5]),
    ],
)
def test_the_best_is_kept_beside_the_latest_and_so_is_one_that_is_being_scored(
    trained, scores, train, expected
):
    broker = trained(scores, **train)
    assert kept(broker) == expected
    broker.restart()
    assert kept(broker) == expected


def test_an_old_best_checkpoint_holds_no_episodes_in_the_run_folder(trained):
    assert trained([0, 0.9, 0.1, 0.1], keep_checkpoints=1).run.fencing.restart_step == 3


def test_a_step_is_named_by_its_number_or_as_the_best(trained, tmp_path, capsys):
    run_dir = trained([0, 0.2, 0.9, 0.5, 0.4, 0.3]).config.run_dir
    assert [find_checkpoint(run_dir, step).step for step in (None, "best", "4")] == [5, 2, 4]
    assert find_checkpoint(tmp_path / "run.yaml", "best").step == 2
    assert not capsys.readouterr().err
    for step, message in [
        ("3", r"Choose from 2, 4, 5\. To compute it from the log: tunixctl replay .* --step 3"),
        ("6", r"Choose from 2, 4, 5\.$"),
        ("0", "the model that the run began from"),
        ("-1", "expected a step's number or `best`"),
    ]:
        with pytest.raises(InputError, match=message):
            find_checkpoint(run_dir, step)


def test_the_best_says_so_if_training_did_not_help(trained, capsys):
    assert find_checkpoint(trained([0.8, 0.5, 0.2]).config.run_dir, "best").step == 1
    assert "the untrained model had 0.8" in capsys.readouterr().err


def test_there_is_no_best_without_a_score(trained):
    with pytest.raises(InputError, match="has a held-out score"):
        find_checkpoint(trained([0, None]).config.run_dir, "best")

"""Which changes to the run file a resumed run takes, and from which step."""

import shutil

import pytest

from tests.support.peers import Broker, Trainer, Worker, train_until
from tests.support.tiny import write_model
from tunix_broker.protocol.conversations import Refused
from tunix_common.errors import InputError

PIPELINE = {"max_staleness": 1}


@pytest.fixture
def broker(configure):
    """At version 3, with a checkpoint of step 2, and groups under way."""
    broker = Broker(configure(pipeline=PIPELINE))
    worker, trainer = Worker(broker), Trainer(broker)
    train_until(2, worker, trainer)
    trainer.save()
    train_until(3, worker, trainer)
    return broker


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"train": {"algorithm": "dapo"}}, 'train.algorithm was "grpo" and is now "dapo"'),
        ({"train": {"lora": {"rank": 4}}}, "train.lora was null"),
        ({"rollout": {"temperature": 0.5}}, "rollout.temperature was 1.0"),
        ({"rollout": {"max_episode_tokens": 64}}, "cannot fall below 128"),
        ({"pipeline": {"max_staleness": 0}}, "max_staleness can go from 1 to 0 only when"),
        ({"pipeline": PIPELINE | {"groups_per_step": 1}}, "groups_per_step can go from 2 to 1"),
    ],
)
def test_a_change_that_cannot_be_honoured_is_named_and_leaves_the_run_as_it_was(
    broker, configure, changes, message
):
    original = broker.store.config()
    with pytest.raises(InputError, match=message):
        broker.restart(configure(**{"pipeline": PIPELINE} | changes))
    assert broker.store.config() == original


def test_a_model_is_known_by_its_files_not_by_its_place(broker, configure, tiny_model, tmp_path):
    broker.restart(configure(model=shutil.copytree(tiny_model, tmp_path / "m"), pipeline=PIPELINE))
    with pytest.raises(InputError, match="does not hold the model that the run began with"):
        broker.restart(configure(model=write_model(tmp_path / "m", seed=1), pipeline=PIPELINE))


def test_a_new_learning_rate_governs_the_steps_after_the_last_checkpoint(broker, configure):
    broker.restart(configure(pipeline=PIPELINE, train={"learning_rate": 0.5}))
    rates = [broker.store.config_at(step)["train"]["learning_rate"] for step in (1, 2, 3, 4)]
    assert rates == [2e-3, 2e-3, 0.5, 0.5]
    with pytest.raises(Refused, match=r"taken with another train\.learning_rate"):
        Trainer(broker, "without-the-checkpoint", version=0)
    Trainer(broker, "with-it", version=2)


def test_a_finished_run_takes_tighter_bounds(configure):
    broker = Broker(configure(pipeline=PIPELINE, train={"steps": 2}))
    train_until(2, Worker(broker), Trainer(broker))
    broker.restart(configure(pipeline={"max_staleness": 0, "groups_per_step": 1}))
    assert len(Worker(broker).leases) == 1


def test_before_any_episode_is_graded_anything_may_change(configure):
    broker = Broker(configure())
    Worker(broker).finish(0, fail=True)
    broker.restart(configure(seed=1, train={"algorithm": "dapo"}))
    assert broker.store.config_at(1)["train"]["algorithm"] == "dapo"

"""A trainer's successor, and what the old one can still do."""

import shutil

import pytest

from tests.support.peers import Broker, Trainer, Worker, train_until
from tests.support.runs import read_lines
from tunix_broker.protocol.conversations import Refused, Replaced, Superseded
from tunix_broker.store.journals import Journal


def test_a_new_trainer_is_sent_the_steps_after_its_checkpoint_byte_for_byte(configure):
    broker = Broker(configure())
    first = Trainer(broker, "first")
    train_until(4, Worker(broker), first)
    broker.restart()
    second = Trainer(broker, "second", version=1)
    second.work()
    assert second.steps == {step: first.steps[step] for step in (2, 3, 4)}
    assert all(len(batches) == 2 for batches in second.steps.values())
    assert broker.progress.published == 4


def test_a_step_whose_report_was_lost_is_published_on_reconnecting(configure):
    broker = Broker(configure())
    trainer = Trainer(broker)
    Worker(broker).finish_all()
    trainer.version = 1
    trainer.connect()
    assert broker.progress.published == 1


def test_a_replaced_trainer_can_neither_log_a_checkpoint_nor_come_back(configure):
    broker = Broker(configure())
    old = Trainer(broker, "old")
    train_until(1, Worker(broker), old)
    Trainer(broker, "new")
    with pytest.raises(Superseded):
        old.work()
    with pytest.raises(Superseded):
        old.save()
    broker.restart()
    with pytest.raises(Replaced):
        old.connect()
    assert broker.store.checkpoints() == []


@pytest.mark.parametrize(("keep", "kept"), [(1, [3]), (2, [2, 3]), (None, [1, 2, 3])])
def test_the_latest_checkpoints_are_kept_whoever_wrote_them(configure, keep, kept):
    broker = Broker(configure(train={"keep_checkpoints": keep}))
    worker = Worker(broker)
    for step in (1, 2, 3):
        trainer = Trainer(broker, f"t{step}", version=step - 1)
        train_until(step, worker, trainer)
        trainer.save()
        trainer.work()
    assert [(c.step, c.trainer) for c in trainer.retain.checkpoints] == [(s, f"t{s}") for s in kept]
    assert broker.store.last_checkpoint() == (3, str(broker.config.run_dir / "checkpoints/t3"))


def test_a_trainer_with_another_run_file_is_refused(configure):
    with pytest.raises(Refused, match=r"differ in train\.learning_rate"):
        Trainer(Broker(configure()), recipe={"train.learning_rate": 0.5})


def test_a_trainers_name_cannot_be_a_path(configure):
    with pytest.raises(Refused, match="name"):
        Trainer(Broker(configure()), "../elsewhere")


@pytest.mark.parametrize(("shared", "deletable"), [(True, ["next"]), (False, ["first", "next"])])
def test_a_copy_of_a_run_may_delete_only_what_it_does_not_share(
    configure, tmp_path, shared, deletable
):
    train = {"checkpoint_dir": "shared"} if shared else {}
    original = Broker(configure(train=train))
    train_until(1, Worker(original), first := Trainer(original, "first"))
    first.save()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    original.restart()
    copy = Broker(configure(train=train, run_dir="copy"))
    for broker, expected in [(copy, deletable), (original, ["first", "next"])]:
        trainer = Trainer(broker, "next", version=1)
        trainer.save()
        trainer.work()
        assert trainer.retain.trainers == expected


def test_a_metrics_file_that_is_harmed_during_a_run_is_written_again(configure):
    broker = Broker(configure())
    journal, path = Journal(broker.store, "steps", "m"), broker.config.run_dir / "m"
    worker, trainer = Worker(broker), Trainer(broker)
    harms = [path.touch, path.unlink, lambda: path.write_text("x"), path.unlink, path.rmdir]
    for step, harm in enumerate(harms, 1):
        harm()
        if step == 4:
            path.mkdir()
        train_until(step, worker, trainer)
        journal.update()
        assert step == 4 or [line["step"] for line in read_lines(path)] == [*range(1, step + 1)]

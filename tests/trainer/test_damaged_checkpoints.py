"""A checkpoint that is damaged gives a message, and one that is out of reach is tried again."""

import sys

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

from tunix_common.errors import InputError
from tunix_common.protos.broker_pb2 import Checkpoint
from tunix_trainer.checkpoints import CheckpointError, Checkpoints, read_params
from tunix_trainer.learning.learner import State

FIRST = Checkpoint(step=1, trainer="t")


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    state = State(*({"w": jnp.arange(5000.0)} for _ in State._fields))
    checkpoints = Checkpoints(str(tmp_path), "t")
    checkpoints.begin_save(1, state)
    checkpoints.wait()
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), state
    )
    return checkpoints, shapes


@pytest.mark.parametrize("files", ["_METADATA", "manifest.ocdbt", "ocdbt.process_0/d/*"])
def test_a_file_cut_short_is_named_with_the_cure(saved, tmp_path, files):
    checkpoints, shapes = saved
    for path in (tmp_path / "t/1/params").glob(files):
        path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(InputError, match=r"t/1 cannot be read .*delete it"):
        checkpoints.restore(FIRST, shapes)
    with pytest.raises(InputError, match=r"t/1 cannot be read .*tunixctl replay"):
        read_params(str(tmp_path / "t"), 1, shapes.params)


def test_a_bucket_that_does_not_answer_is_worth_a_restart(saved, monkeypatch):
    def restore(*args):
        raise ValueError("UNAVAILABLE: Error reading gs://bucket")

    monkeypatch.setattr(ocp.AsyncCheckpointer, "restore", restore)
    checkpoints, shapes = saved
    with pytest.raises(CheckpointError, match="UNAVAILABLE"):
        checkpoints.restore(FIRST, shapes)

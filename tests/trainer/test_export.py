"""A checkpoint of an untrained model exports as the files that it was read from."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
from safetensors.numpy import load_file

from tests.support.families import write_family
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.parameters import parameters
from tunix_common.models.tensors import StoredTensors, stack_param
from tunix_trainer import export as exporting
from tunix_trainer.checkpoints import Checkpoints, copy_param
from tunix_trainer.learning.learner import State


def save(folder, params):
    checkpoints = Checkpoints(str(folder), "trainer")
    checkpoints.begin_save(1, State(*[params] * len(State._fields)))
    checkpoints.wait()
    return str(folder / "trainer")


def untrained(folder, family):
    model = write_family(folder / "model", family)
    config = read_model_config(model)
    tensors = StoredTensors(model, config)
    params = {name: stack_param(name, tensors, config) for name in parameters(config)}
    return str(model), save(folder, jax.tree.map(jnp.asarray, params))


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3_moe", "float32"), ("qwen3_5_moe", "bfloat16")]
)
def test_a_large_model_goes_through_the_disk_into_several_files(
    tmp_path, monkeypatch, family, dtype
):
    model, saved = untrained(tmp_path, family)
    target = tmp_path / "exported"
    exporting.export(model, saved, 1, target)
    monkeypatch.setattr(exporting, "_FILE_BYTES", 50_000)
    monkeypatch.setattr(exporting, "_PARAM_BYTES", 5_000)
    exporting.export(model, saved, 1, target, dtype=dtype)

    files = {path.name: load_file(path) for path in target.glob("*.safetensors")}
    index = json.loads((target / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(files) > 2 and index == {name: file for file in files for name in files[file]}
    assert json.loads((target / "config.json").read_text())["dtype"] == dtype
    assert not list(target.glob(".*"))
    config = read_model_config(target)
    written, original = (StoredTensors(folder, config) for folder in (target, tmp_path / "model"))
    for name in original:
        assert written[name].dtype == dtype
        np.testing.assert_array_equal(written[name], original[name].astype(dtype), name)


def test_a_checkpoint_that_cannot_be_read_leaves_the_earlier_export_whole(tmp_path):
    model, saved = untrained(tmp_path, "qwen3")
    target = tmp_path / "exported"
    exporting.export(model, saved, 1, target)
    before = {path.name: path.read_bytes() for path in target.iterdir()}
    shutil.rmtree(tmp_path / "trainer/1/params/ocdbt.process_0")
    with pytest.raises(InputError, match="cannot be read"):
        exporting.export(model, saved, 1, target, dtype="bfloat16")
    assert {path.name: path.read_bytes() for path in target.iterdir()} == before


def test_an_array_of_several_chunks_is_read_whole_and_a_lost_chunk_is_not_taken_for_zeros(tmp_path):
    """As the workers of Pathways write it: a folder for each array, and a file for each shard."""
    array = np.arange(70, dtype=np.float32).reshape(10, 7)
    folder = tmp_path / "1/params/w"
    spec = {"driver": "zarr", "kvstore": f"file://{folder}", "metadata": {"chunks": [4, 3]}}
    stored = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result()
    stored[...] = array
    copy_param(str(tmp_path), 1, "w", read := np.empty_like(array))
    np.testing.assert_array_equal(read, array)
    (folder / "1.1").unlink()
    with pytest.raises(InputError, match="cannot be read"):
        copy_param(str(tmp_path), 1, "w", read)

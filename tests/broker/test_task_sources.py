"""Tasks from Parquet files, Hugging Face datasets and generators."""

import datetime
import decimal
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.runs import make_config
from tunix_broker.tasks import open_tasks
from tunix_broker.tasks.inputs import read_inputs
from tunix_broker.tasks.readers import generators
from tunix_common.config.tasks import TaskSource
from tunix_common.errors import InputError

WITH_TOOLS = [
    {"question": "007", "tools": [{"name": "add", "parameters": {"a": {"type": "integer"}}}]},
    {"question": "b", "tools": [{"name": "find", "parameters": {"text": {"about": "x"}}}], "n": 1},
]
GENERATORS = """
import itertools, random
import numpy as np

def sums(count=3):
    for n in range(count):
        yield {"n": np.int64(n), "drawn": [random.random(), np.random.rand()]}

def endless():
    return ({"n": n} for n in itertools.count())

def failing():
    yield {"n": 1}
    yield {"n": 1 / 0}

def unwritable():
    yield {"n": object()}
"""


def read(**keys):
    return [json.loads(task) for task in open_tasks(TaskSource(**keys))]


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path, row_group_size=1)
    return path


def test_parquet_rows_with_different_tool_schemas_gain_no_nulls(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", WITH_TOOLS)
    assert "null" in json.dumps(pq.read_table(path).to_pylist())
    assert read(file=path) == WITH_TOOLS


def test_parquet_values_keep_their_meaning(tmp_path):
    columns = {
        "big": [2**62 + 1, None],
        "price": [decimal.Decimal("1.50")] * 2,
        "day": [datetime.date(2024, 3, 1)] * 2,
        "list": [[1, None]] * 2,
        "map": pa.array([[("k", 1)]] * 2, pa.map_(pa.string(), pa.int8())),
        "json": pa.array(['{"default": null}'] * 2, pa.json_()),
        "label": pa.array(["x", "x"]).dictionary_encode(),
        "__index_level_0__": [7, 9],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    same = {"price": "1.50", "day": "2024-03-01", "list": [1, None], "map": {"k": 1}}
    same |= {"json": {"default": None}, "label": "x"}
    assert read(file=tmp_path / "t.parquet") == [{"big": 2**62 + 1, **same}, same]


def test_a_binary_column_is_refused_until_it_is_dropped(tmp_path):
    path = write_parquet(tmp_path / "t.parquet", [{"q": "a"}, {"q": "b", "image": b"\x89PNG"}])
    with pytest.raises(InputError, match=r"row 2: `image` .*rename: \{image: null\}"):
        read(file=path)
    assert read(file=path, rename={"image": None}) == [{"q": "a"}, {"q": "b"}]


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """A folder laid out as a repository on the Hub, which `datasets` takes in place of a name."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "sums").mkdir()
    write_parquet(folder / "train.parquet", WITH_TOOLS)
    write_parquet(folder / "test.parquet", WITH_TOOLS)
    return str(folder)


def test_a_dataset_is_read_by_split(dataset):
    assert read(dataset=dataset, split="train") == WITH_TOOLS
    assert read(dataset=dataset, split="test[1:]") == WITH_TOOLS[1:]
    with pytest.raises(InputError, match="needs a `split`: one of train, test"):
        read(dataset=dataset)
    with pytest.raises(InputError, match=r"cannot be loaded: .*dev"):
        read(dataset=dataset, split="dev")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "make.py").write_text(GENERATORS)
    return tmp_path / "make.py"


def test_a_generator_draws_the_same_tasks_at_each_start_and_others_for_evaluation(
    source, tiny_model
):
    keys = {
        "tasks": "make.py:sums",
        "eval_tasks": {"generator": "make.py:sums", "args": {"count": 2}},
    }
    config = make_config(source.parent, tiny_model, environment=keys)
    state = random.getstate()
    first, second = read_inputs(config), read_inputs(config)
    assert random.getstate() == state
    assert list(first.tasks["echo"]) == list(second.tasks["echo"])
    assert [json.loads(task)["n"] for task in first.eval_tasks["echo"]] == [0, 1]
    assert not set(first.tasks["echo"]) & set(first.eval_tasks["echo"])


def test_an_endless_generator_needs_a_limit(source, monkeypatch):
    monkeypatch.setattr(generators, "MAX_TASKS", 5)
    assert read(generator=f"{source}:endless", limit=7) == [{"n": n} for n in range(7)]
    with pytest.raises(InputError, match=r"has not ended after 5 tasks.*limit"):
        read(generator=f"{source}:endless")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("failing", r"task 2: ZeroDivisionError: .*make.py, line 14"),
        ("unwritable", "task 1: `n` cannot be written as JSON"),
        ("absent", "defines no `absent`"),
    ],
)
def test_a_broken_generator_is_refused(source, name, message):
    with pytest.raises(InputError, match=message):
        read(generator=f"{source}:{name}")

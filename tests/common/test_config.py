"""A run file is read as it was meant, or refused with line, key and cause."""

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from tunix_common.config import load_run_file
from tunix_common.config.syntax import Document
from tunix_common.errors import InputError
from tunix_console.deploy.yaml_text import to_yaml

RUN = """\
model: org/model
run_dir: runs/café
environments:
  - name: sums
    class: env.py:Sums
    tasks: data/train.jsonl
    args:
      value: 1
train:
  learning_rate: 2e-5
  steps: 10
"""


@pytest.fixture
def load(tmp_path):
    def load(text=RUN, *overrides):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_run_file(tmp_path / "run.yaml", overrides)

    return load


def test_paths_are_relative_to_the_run_file(load, tmp_path):
    config = load()
    (environment,) = config.environments
    assert config.run_dir == tmp_path / "runs/café"
    assert environment.cls == f"{tmp_path}/env.py:Sums"
    assert environment.tasks.file == tmp_path / "data/train.jsonl"
    assert config.train.learning_rate == 0.00002


SAVED = {
    "a byte-order mark": RUN.encode("utf-8-sig"),
    "UTF-16": RUN.replace("\n", "\r\n").encode("utf-16"),
    "Windows-1252": RUN.replace("\n", "\r\n").encode("cp1252"),
    "backslashes": RUN.replace("data/", "data\\"),
    "tabs that indent nothing": RUN.replace("steps: 10", "steps:\t10\t# ten\n\t"),
    "a quoted number": RUN.replace("2e-5", "'2e-5'"),
    "a leading zero": RUN.replace("10", "010"),
    "an empty section": RUN + "eval:\n  # every: 5\n",
    "a merge": RUN.replace("steps: 10", "<<: {steps: 10}"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_run_file_as_people_save_it_means_the_same(load, form):
    assert load(SAVED[form]) == load()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, text) for text in ["007", "1:30", "0x1F", "2024-03-01", "1.2.3", "1,5", "="]),
        *[("2e-5", 2e-5), ("1E3", 1000.0), ("-.5", -0.5), ("1_000", 1000), ("0", 0)],
        *[("true", True), ("'no'", "no"), ("null", None), ("[1, '2']", [1, "2"])],
    ],
)
def test_a_value_is_what_it_looks_like(load, text, value):
    written = load(RUN.replace("value: 1", f"value: {text}"))
    overridden = load(RUN, f"environments.0.args.value={text}")
    for config in (written, overridden):
        assert repr(config.environments[0].args["value"]) == repr(value)


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("|\n        \tgo:\tx\t# y\t\n        \xa0z", "\tgo:\tx\t# y\t\n\xa0z\n"),
        ("Item\xa0#3 costs", "Item\xa0#3 costs"),
        ("'a\t# b\xa0'", "a\t# b\xa0"),
    ],
)
def test_tabs_and_no_break_spaces_in_text_are_kept(load, written, text):
    assert load(RUN.replace("value: 1", f"value: {written}")).environments[0].args["value"] == text


@given(
    st.text("0123456789eE_.+-xo:", max_size=7) | st.sampled_from(["no", "~", "<<", "“a”", "a\xa0"])
)
@example("4721e85")
def test_text_that_is_written_is_read_back(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    keys = {"args": {"value": text, text + "0": 1e-5, 1: None}}
    path.write_text(to_yaml(keys))
    assert Document(path).value == yaml.safe_load(path.read_text()) == keys


ALIASES = ", ".join(f"&n{n + 1} [{f'*n{n}, ' * 9}]" for n in range(9))
PAST_A_LIMIT = {
    "aliases": (f"[&n0 x, {ALIASES}]", "line 8: with its aliases written out"),
    "aliases of text": (f"[&a {'x' * 9000}, {'*a, ' * 200}]", "with its aliases written out"),
    "nesting": ("[" * 101 + "]" * 101, "line 8: this is nested more than 100 levels"),
    "deeper than Python goes": ("[" * 600 + "]" * 600, "line 8: this is nested more than 100"),
    "size": ("x" * 2**20, "larger than the limit of 1 MiB"),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_run_file_past_a_limit_is_refused(load, limit):
    value, message = PAST_A_LIMIT[limit]
    with pytest.raises(InputError, match=message):
        load(RUN.replace("value: 1", f"value: {value}"))


BROKEN = [
    ("  steps", "\xa0\xa0steps", "line 11: YAML takes a no-break space for a letter"),
    ("value: 1", "value:\xa01", "line 8: YAML takes a no-break space"),
    ("run_dir: ", "run_dir:\xa0", "line 2: YAML takes a no-break space"),
    ("value: 1", "value: {{name}}", "line 8: a key must be text"),
    ("steps:", "step:", "line 11: train.step: unknown key. Did you mean `steps`"),
    ("model:", "Model:", "line 1: Model: unknown key. Did you mean `model`"),
    ("steps: 10", "steps: 10\n  group_size: 4", "line 12: .*Did you mean `rollout.group_size`"),
    ("tasks:", "taks:", "line 6: environments.0.taks: unknown key. Did you mean `tasks`"),
    ("data/train.jsonl", "{file: t.csv, limt: 1}", "tasks.limt: unknown key. Did you mean `limit`"),
    ("data/train.jsonl", "{file: t.csv, split: a}", "line 6: .*`split` is for a `dataset`"),
    ("data/train.jsonl", "{file: t.csv, encoding: ansii}", "tasks.encoding: expected a name"),
    ("data/train.jsonl", "{limit: 1}", "give one of `file`, `dataset` and `generator`"),
    ("model: org/model\n", "", "run.yaml: model: this key is required"),
    ("  steps: 10\n", "", "line 9: train: set `steps` or `epochs`"),
    ("steps: 10", "steps: -1", "line 11: train.steps: .* or equal to 0, found -1"),
    ("steps: 10", "steps: true", "train.steps: expected a number, found true"),
    ("2e-5", "0,00002", "line 10: train.learning_rate: .*valid number.*found '0,00002'"),
    ("2e-5", ".inf", "train.learning_rate: .*finite"),
    ("steps: 10", "steps: 10\n  steps: 20", "line 12: the key `steps` appears twice"),
    ("  steps", "\tsteps", "line 11: YAML does not allow a tab here"),
    ("steps: 10", "steps:10", "line 11: expected `key: value`, with the space"),
    ("  steps", "    steps", "line 11: this `:` is out of place"),
    ("value: 1", "value: “hi”", "line 8: “hi” has curly quotes"),
    (
        "value: 1",
        "value: no",
        'line 8: `no` could be text or a switch. Write "no" in quotes, or false',
    ),
    ("value: 1", "value: &a [*a]", "line 8: this value contains itself"),
    ("value: 1", 'value: "open', "that begins on line 8"),
    ("value: 1", "value: \x00", "line 8: remove the control character"),
    ("value: 1", "value: !!python/name:os.getcwd ''", "line 8: could not determine a constructor"),
    ("  - name", "    name", "line 3: environments: expected a list"),
    (
        "name: sums",
        "name: 2024",
        "environments.0.name: expected text, found 2024. Put it in quotes",
    ),
    ("env.py:Sums", "env.py", "line 5: environments.0.class: expected `file.py:Name`"),
    ("org/model", "./absent", "line 1: model: the folder .*absent does not exist"),
    (RUN, RUN + "pipeline: {depth: deep}", "line 12: pipeline.depth: .*integer.* Or: .*'auto'"),
    (RUN, RUN + "rollout: {top_p: 0.9}", "line 12: rollout: `top_p` is not supported"),
    (RUN, "", "expected keys such as `model:`"),
]


@pytest.mark.parametrize(("old", "new", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_run_file_is_refused(load, old, new, message):
    with pytest.raises(InputError, match=message):
        load(RUN.replace(old, new))


def test_overrides_reach_new_sections_named_environments_and_short_forms(load, tmp_path):
    config = load(
        RUN,
        "rollout.group_size=3",
        "environments.sums.tasks.limit=5",
        "environments.0.agent.args.system_prompt=Answer: in C# # briefly",
    )
    (environment,) = config.environments
    assert (config.rollout.group_size, environment.tasks.limit) == (3, 5)
    assert environment.tasks.file == tmp_path / "data/train.jsonl"
    assert environment.agent.args == {"system_prompt": "Answer: in C# # briefly"}


@pytest.mark.parametrize("value", ["t.csv", "{file: t.csv}"])
def test_a_path_in_an_override_is_relative_to_the_working_directory(
    load, tmp_path, monkeypatch, value
):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = load(RUN, f"environments.0.tasks={value}")
    assert config.environments[0].tasks.file == tmp_path / "elsewhere/t.csv"


def test_an_override_leaves_the_other_uses_of_an_alias_alone(load):
    second = "  - {name: more, class: 'env.py:Sums', tasks: t.csv, args: *shared}\ntrain:"
    text = RUN.replace("args:", "args: &shared").replace("train:", second)
    config = load(text, "environments.more.args.value=2")
    assert [environment.args["value"] for environment in config.environments] == [1, 2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps", "is not an override"),
        ("train.stpes=3", "with train.stpes=3: train.stpes: unknown key. Did you mean `steps`"),
        ("trian.steps=3", "with trian.steps=3: trian: unknown key. Did you mean `train`"),
        ("train.steps=many", "with train.steps=many: train.steps: .*valid integer"),
        ("train.steps.x=1", "`10` is a value, and has no key `x`"),
        ("environments.other.weight=2", "the list has no item `other`"),
        pytest.param("rollout.template_args" + ".a" * 600 + "=1", "nested", id="a deep key"),
        ("deploy.bucket=my-bucket", "bucket: expected gs://BUCKET/FOLDER, found 'my-bucket'"),
        ("deploy.trainer.memory=64GB", "expected a quantity such as 2, 500m or 64Gi"),
        ("environments.0.name=my env", "expected one word"),
        ("train.buckets=[1,", "is not a YAML value"),
        ("rollout.template_args.enable_thinking=off", "could be text or a switch"),
    ],
)
def test_a_broken_override_is_refused(load, override, message):
    with pytest.raises(InputError, match=message):
        load(RUN, override)

"""A task file as people save it gives the tasks of a clean one, or is refused with the line."""

import csv
import gzip
import io
import json

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunix_broker.tasks import open_tasks
from tunix_broker.tasks.readers import files, rows
from tunix_broker.tasks.readers import json as json_reader
from tunix_common.config.tasks import TaskSource
from tunix_common.errors import InputError

TASKS = [
    {"question": "Add 1,000 and 5; be brief", "answer": "007"},
    {"question": 'Café "Größe"\ncosts €5?', "answer": "1.50"},
    {"question": "NaN", "answer": ""},
]
ROWS = '"Add 1,000 and 5; be brief",007\n"Café ""Größe""\ncosts €5?",1.50\nNaN,\n'
CSV = "question,answer\n" + ROWS
SEMICOLONS = CSV.replace("n,a", "n;a").replace('",', '";').replace("N,", "N;")
LINES = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)
TEXTS = {
    "t.csv": CSV,
    "t.tsv": CSV.replace("n,a", "n\ta").replace('",', '"\t').replace("N,", "N\t"),
    "t.jsonl": LINES,
    "t.json": json.dumps(TASKS, indent=2, ensure_ascii=False),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [json.loads(t) for t in open_tasks(TaskSource(file=tmp_path / name, **keys))]

    return read


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends_change_nothing(read, name, ending, encoding):
    assert read(name, TEXTS[name].replace("\n", ending).encode(encoding)) == TASKS


SAVED = {
    "semicolons": ("t.csv", SEMICOLONS),
    "a separator line": ("t.csv", "sep=;\n" + SEMICOLONS),
    "tabs in a .csv": ("t.csv", TEXTS["t.tsv"]),
    "blank rows": ("t.csv", "\n,\nquestion,answer\n\n" + ROWS + ",\n \n\x1a"),
    "a title": ("t.csv", "My tasks\n" + CSV),
    "a title as Excel pads it": ("t.csv", "Tasks;\n;\n" + SEMICOLONS),
    "a title with a comma": ("t.csv", "Tasks, March\n\n" + SEMICOLONS),
    "a title as wide as the table": ("t.csv", "Author,Accounts\n\n" + CSV),
    "labelled lines above": ("t.csv", "Report\nExported:,2024-03-01\n# by hand, twice\n\n" + CSV),
    "spaces in the header": ("t.csv", " question ,answer \n" + ROWS),
    "spaces after commas": ("t.csv", CSV.replace("n,a", "n, a").replace('",', '", ')),
    "row numbers": (
        "t.csv",
        ",question,answer\n0," + ROWS.replace("7\n", "7\n1,").replace("0\nN", "0\n2,N"),
    ),
    "empty columns": ("t.csv", CSV.replace("r\n", "r,,\n").replace("7\n", "7,,\n")),
    "joined tables": ("t.csv", CSV.replace("NaN", "\ufeffquestion,answer\nNaN")),
    "joined lines": ("t.jsonl", "\n" + LINES.replace("}\n", "}\n\n\ufeff")),
    "no last line end": ("T.JSONL", LINES.rstrip()),
    "a list in a .jsonl": ("t.jsonl", TEXTS["t.json"]),
    "indented objects": ("t.jsonl", "\n".join(json.dumps(task, indent=1) for task in TASKS)),
    "lines in a .json": ("t.json", LINES),
    "a list under a key": ("t.json", json.dumps({"data": TASKS})),
    "a split's name as the key": ("t.json", json.dumps({"train": TASKS})),
    "a version beside the list": ("t.json", json.dumps({"version": 1, "data": TASKS})),
    "pandas' default": ("t.json", pandas.DataFrame(TASKS, index=[7, 2, 10]).to_json()),
    "pandas' default in a .jsonl": ("t.jsonl", pandas.DataFrame(TASKS).to_json()),
    "pandas' table": ("t.json", pandas.DataFrame(TASKS).to_json(orient="table", index=False)),
    "a narrow title with the delimiter": (
        "t.csv",
        "Tasks, March\n,question,answer\n0,"
        + ROWS.replace("7\n", "7\n1,").replace("0\nN", "0\n2,N"),
    ),
    "gzip": ("t.csv.gz", gzip.compress(CSV.encode())),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_tasks(read, form):
    assert read(*SAVED[form]) == TASKS


@pytest.mark.parametrize("title", ["", "Tasks\n\n"])
def test_one_column_is_not_split_at_other_delimiters(read, title):
    tasks = read("t.csv", title + "question\nStop; wait\nGo; run\n")
    assert tasks == [{"question": "Stop; wait"}, {"question": "Go; run"}]


@pytest.mark.parametrize(
    "text",
    [
        "English word\ncat\ndog\n",
        "word,plural\n\ncat,cats\ndog,dogs\n",
        "Word,Plural\n\ncat,cats\n\ndog,dogs\n",
        "Question, Answer\ncat,chat\ndog,chien\n",
        "Question, Answer\ncat,chat\ngood day,bonjour\n",
        "Question:,Answer:\ncat,chat\ndog,chien\n",
        "Question,Correct?\nRed,yes\n\nBlue,no\n",
        "Question,Answer\n\nName a colour,red\nWhat is 2+2?,4\n",
    ],
)
def test_a_task_that_looks_like_a_header_stays_a_task(read, text):
    assert read("t.csv", text) == list(csv.DictReader(io.StringIO(text), skipinitialspace=True))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("Tasks, March 2024\n" + CSV, 2),
        ("Exported:,2024-03-01\n" + CSV, 2),
        ("Author,Accounts\n\nQuestion,Answer\ncat,chat\n", 3),
        ("Author,Accounts\nMonth,March\n\n" + CSV, 4),
        ("My tasks\nquestion\nStop; wait\nGo; run\n", 2),
        ("English sentence\nHello, world\nHi, there\n", 2),
    ],
)
def test_a_header_that_is_in_doubt_must_be_named(read, text, line):
    with pytest.raises(InputError, match="header_line"):
        read("t.csv", text)
    table = text.split("\n", line - 1)[-1]
    assert read("t.csv", text, header_line=line) == read("t.csv", table, header_line=1)


def test_quotes_that_may_or_may_not_join_rows_must_be_explained(read):
    text = 'q\ta\n"Open\t1\nb\t2\nA 12"\t3\nd\t4\n'
    with pytest.raises(InputError, match=r"4 rows if .* and 2 if .*`quoted: false`"):
        read("t.tsv", text)
    assert [t["q"] for t in read("t.tsv", text, quoted=False)] == ['"Open', "b", 'A 12"', "d"]
    assert [t["q"] for t in read("t.tsv", text, quoted=True)] == ["Open\t1\nb\t2\nA 12", "d"]


def test_one_of_several_lists_is_chosen_by_field(read):
    text = json.dumps({"test": TASKS[:1], "train": TASKS[1:], "licence": "MIT"})
    with pytest.raises(InputError, match="set `field: test`"):
        read("t.json", text)
    assert read("t.json", text, field="train") == TASKS[1:]
    with pytest.raises(InputError, match="no list of objects under `dev`"):
        read("t.json", text, field="dev")


@pytest.mark.parametrize(
    "task",
    [
        {"question": "Sort these", "data": [3, 1]},
        {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "add"}]},
    ],
)
def test_a_file_may_be_one_task(read, task):
    assert read("t.json", json.dumps(task)) == [task]


def test_a_series_of_objects_is_not_unwrapped(read):
    tasks = [{"data": [{"a": 1}]}, {"data": [{"a": 2}]}]
    assert read("t.json", "\n".join(map(json.dumps, tasks))) == tasks


ODD_TEXTS = ["→", "½²é", "Ã©", "\x1b[31m😀", "┌─┬─┐", "∑∫√≤日本語ÀÉÎ" * 99]


@pytest.mark.parametrize("text", ODD_TEXTS, ids=lambda text: text[:5])
def test_valid_utf8_is_never_read_as_anything_else(read, text):
    assert read("t.csv", f"q,a\n{text},1\n") == [{"q": text, "a": "1"}]


def test_utf8_with_a_damaged_byte_is_not_taken_for_windows_1252(read):
    with pytest.raises(InputError, match="neither Unicode nor Windows-1252"):
        read("t.csv", "q,a\nUn café crème et une pâtisserie,1\n".encode() + b"Two \xe9clairs,2\n")


def test_a_file_too_large_to_recognize_is_utf8_unless_named(read, monkeypatch):
    monkeypatch.setattr(files, "_RECOGNIZED_BYTES", 20)
    assert read("t.jsonl", LINES.encode("utf-8-sig")) == TASKS
    assert read("t.json", LINES.encode("cp1252"), encoding="cp1252") == TASKS
    with pytest.raises(InputError, match=r"not UTF-8 text.*encoding: "):
        read("t.json", LINES.encode("cp1252"))


@pytest.mark.parametrize(("name", "start"), [("t.jsonl", '{"a": 1}\n{"a": "'), ("t.csv", "a\n")])
def test_a_task_past_the_limit_is_refused_before_its_end(read, monkeypatch, name, start):
    monkeypatch.setattr(rows, "MAX_TASK_BYTES", 100)
    # The last byte is not UTF-8, so to reach it would be another error.
    with pytest.raises(InputError, match="line 2: the task is larger than the limit"):
        read(name, start.encode() + b"x" * 2_000_000 + b"\xff", encoding="utf-8")


def test_a_json_file_past_its_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_JSON_FILE_BYTES", 100)
    with pytest.raises(InputError, match="Save it as JSON Lines"):
        read("t.json.gz", gzip.compress(TEXTS["t.json"].encode()))


def test_a_tsv_that_quotes_nothing_keeps_its_quotes(read):
    assert read("t.tsv", 'a\tb\n"Hi" she said\t5"\n') == [{"a": '"Hi" she said', "b": '5"'}]


def test_json_values_keep_their_types(read):
    task = {"id": 2**70, "code": "007", "x": 1.0, "ok": True, "no": None, "text": "a\u2028b\x85"}
    (found,) = read("t.jsonl", json.dumps(task, ensure_ascii=False))
    assert repr(found) == repr(task)


@given(
    st.lists(st.lists(st.text('ab ,;|\t"\n0é'), min_size=2, max_size=2), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter):
    rows = [[f"{first}x", second] for first, second in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["Question", "Answer"], *rows])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    tasks = open_tasks(TaskSource(file=path, quoted=True))
    assert [list(json.loads(t).values()) for t in tasks] == rows


BROKEN = [
    ("t.jsonl", '{"a": 1}\n\n[1]\n', "line 3: expected an object with named values, found a list"),
    ("t.jsonl", '{"a": 1}\n{"a": \n{"a": 3}\n', "line 2: the text ends before the JSON does"),
    ("t.jsonl", '{"a": 1} {"a": 2}\n', "line 1: expecting the end of the line"),
    ("t.jsonl", "{'a': 1}\n", "line 1: JSON needs straight double quotes"),
    ("t.jsonl", '{"a": 1, "a": 2}\n', "line 1: the key `a` appears twice"),
    ("t.jsonl", '{"a": 1}\n{"a": [NaN]}\n', "line 2: `a` cannot be written as JSON .it holds NaN"),
    ("t.jsonl", '{"a": "\\ud83d"}\n', "line 1: `a` cannot be written as JSON .*surrogate"),
    ("t.jsonl", '{"a":' + "[" * 101 + "]" * 101 + "}", "line 1: .*nested"),
    ("t.jsonl", '{"a":' + "[" * 100_000, "line 1: .*nested"),
    ("t.json", '[\n{"a": 1},\n"b"]', "line 3: expected an object with named values, found text"),
    ("t.json", '[\n{"a": 1}\n{"a": 2}]', "line 3: expecting ',' or a final ']'"),
    ("t.json", '[\n{"a": 1},\n', "line 2: the text ends before the JSON does"),
    ("t.json", '{"data": [{"a": 1}],\n"more": 2}', "set `field: data`"),
    ("t.json", '{"q": ["x", "y"], "a": [1, 2]}', "write them as a list of objects"),
    ("t.json", pandas.DataFrame(TASKS).to_json(orient="index"), "is a single object.*records"),
    ("t.json", pandas.DataFrame(TASKS).to_json(orient="split"), "as a list of objects"),
    ("t.json", '[{"a":' + "[" * 600 + "]" * 600 + "}]", "line 1: .*depth"),
    (
        "t.csv",
        'a,b\n"x\ny",1\nAdd 1,000,2\n',
        "line 4: the row has 3 cells, but the header on line 1",
    ),
    ("t.csv", "q,a\nHello, world,x\nHi, there,y\n", "line 2: the row has 3 cells"),
    ("t.csv", "question\nHello, world\nHi, there\n", "line 2: the row has 2 cells"),
    ("t.csv", "a,b\n1,2\nTotal\n", "line 3: the row has 1 cell,"),
    ("t.csv", 'a,b\n1,"2\n3,4\n', "line 2: a cell begins with a double quote"),
    ("t.csv", "q,a,n\nx,y,2\nTotal,,2\n", "line 3: this looks like a row of totals or units"),
    ("t.csv", "q,mass\n,(kg)\nx,2\n", "line 2: this looks like a row of totals or units"),
    ("t.json", '[{"a": 1}]\n[{"a": 2}]', "line 1: expecting ',' or a final"),
    ("t.csv", "Word,French\ncat,chat,m\ndog,chien,m\n", "line 2: the row has 3 cells"),
    ("t.csv", "a,a\n1,2\n", "line 1: 2 columns are named `a`"),
    ("t.csv", "a,,c\n1,2,3\n", "line 2: a cell's column has no name"),
    ("t.csv", "What is 2+2?,4\nName a colour,red\n", "line 1: expected the names of the columns"),
    ("t.csv", "a,b\nСколько будет два,4\n".encode("cp1251"), "name its encoding"),  # noqa: RUF001
    ("t.csv", "a,b\n1,2\n".encode("utf-16")[:-1], "neither Unicode nor"),
    ("t.csv", "a,b\n", "holds no task"),
    ("t.jsonl", "", "holds no task"),
    ("t.xlsx", b"PK\x03\x04", "Save its table as CSV"),
    ("t.txt", "a", "ends in .jsonl"),
    ("t.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("t.parquet", "PAR1 cut short", "cannot be read as Parquet"),
    ("t.jsonl.gz", gzip.compress(LINES.encode())[:-20], "cannot be read"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_refused_with_file_line_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content)


def test_what_cannot_be_guessed_can_be_said(read):
    text = "x,y\nCorrect?:mają\n1:2\n".encode("cp1250")
    tasks = read("t.csv", text, encoding="windows-1250", delimiter=":", header_line=2)
    assert tasks == [{"Correct?": "1", "mają": "2"}]


def test_what_was_inferred_is_reported(tmp_path):
    (tmp_path / "t.csv").write_bytes(("My tasks\n\n" + CSV).encode("cp1252"))
    notes = open_tasks(TaskSource(file=tmp_path / "t.csv")).notes
    assert notes == ["read as Windows-1252", "header on line 3"]


def test_columns_are_renamed_swapped_and_dropped(read):
    rename = {"a": "b", "b": "a", "c": None}
    assert read("t.csv", "a,b,c,d\n1,2,3,4\n", rename=rename) == [{"b": "1", "a": "2", "d": "4"}]


def test_a_rename_that_misses_or_overwrites_is_refused(read):
    with pytest.raises(InputError, match=r"no column `Question`.*Did you mean `question`"):
        read("t.csv", CSV, rename={"Question": "prompt"})
    with pytest.raises(InputError, match=r"line 1: .*two columns the name `answer`"):
        read("t.jsonl", LINES, rename={"question": "answer"})


def test_a_limit_takes_the_first_tasks(read):
    assert read("t.jsonl", LINES + "broken", limit=2) == TASKS[:2]


def test_tasks_too_many_for_memory_outlive_their_file(tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_text("".join(json.dumps({"n": n, "pad": "é" * 3000}) + "\n" for n in range(1000)))
    tasks = open_tasks(TaskSource(file=path))
    path.write_text("")
    assert [json.loads(tasks[n])["n"] for n in (999, 0, 256, 255)] == [999, 0, 256, 255]

"""An environment's `tasks` and `eval_tasks`: where they come from."""

import codecs
import io
import re
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from tunix_common.config.base import LocalPath, Reference, Section, matching

_OPTIONS = {
    "file": ("encoding", "delimiter", "header_line", "quoted", "field"),
    "dataset": ("subset", "split", "revision"),
    "generator": ("args",),
    "harbor": (),
}


def spell_out(source: str) -> dict[str, Any]:
    """The keys that `tasks: train.jsonl` or `tasks: file.py:name` is short for."""
    return {"generator" if re.search(r":[^\W\d]\w*$", source) else "file": source}


class TaskSource(Section):
    """An environment's tasks or demonstrations: a file, Hub dataset, generator or Harbor folder.

    This only describes the source. The broker reads it, in `tunix_broker.tasks`.
    """

    file: LocalPath | None = None
    """A JSON Lines, JSON, CSV, TSV or Parquet file. `tasks: train.jsonl` is short for this."""
    dataset: str | None = None
    """In place of `file`: the name of a dataset on the Hugging Face Hub."""
    generator: Reference | None = None
    """In place of `file`: a function that yields dicts. `tasks: file.py:name` is short for this."""
    harbor: LocalPath | None = None
    """In place of `file`: a folder of [Harbor's task folders](workloads.md#harbor)."""
    rename: dict[str, str | None] = Field(default_factory=dict)
    """New names for columns, as in `{problem: question}`. The name `null` drops a column."""
    limit: PositiveInt | None = None
    """Use only the first so many tasks."""
    encoding: str | None = None
    """The file's encoding, such as `cp1250`. Unicode and Windows-1252 are recognized without it."""
    delimiter: Annotated[str, matching(r'[^"\r\n]', "one character, and no quote")] | None = None
    """The character between a table's cells. A comma, semicolon, tab or bar is found without it."""
    header_line: PositiveInt | None = None
    """The line that names a table's columns. By default, the first one below any title."""
    quoted: bool | None = None
    """Whether double quotes enclose a table's cells. With `false` they are text."""
    field: str | None = None
    """The key under which a JSON file lists the tasks, if the file is one object."""
    subset: str | None = None
    """The dataset's subset, if it has several."""
    split: str | None = None
    """The dataset's split, such as `train` or `train[:90%]`. Required if it has several."""
    revision: str | None = None
    """The dataset's commit, tag or branch."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the generator."""

    def __str__(self) -> str:
        return str(self.file or self.dataset or self.generator or self.harbor)

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, source: Any) -> Any:
        if isinstance(source, list):
            raise ValueError("expected one file, found a list. To mix files, list environments")
        return spell_out(source) if isinstance(source, str) else source

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            return (
                encoding and io.TextIOWrapper(io.BytesIO(), codecs.lookup(encoding).name).encoding
            )
        except LookupError:
            raise ValueError(f"expected a name such as `cp1250`, found `{encoding}`") from None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [kind for kind in _OPTIONS if getattr(self, kind)]
        if len(kinds) != 1:
            raise ValueError("give one of `file`, `dataset` and `generator`, or `harbor`")
        for kind, options in _OPTIONS.items():
            for option in options:
                if kind not in kinds and getattr(self, option):
                    raise ValueError(f"`{option}` is for a `{kind}`, not a `{kinds[0]}`")
        return self

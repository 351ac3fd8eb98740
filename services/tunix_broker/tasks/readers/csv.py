"""Reads CSV and TSV. Every cell is text, exactly as it was written.

A row is never dropped or repaired on a guess. Only blank rows, a title above the header and
repeats of the header are passed over, and the title is reported.
"""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TextIO

from tunix_broker.tasks.readers.rows import Reading, Rows

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 500
_MAX_TITLE_LINES = 20
_NAME = re.compile(r"(?=.*[^\W\d])(?!```)[^;\t|]{0,59}[^;\t|?.!:]|\w+[?.]|#|\d{4}", re.DOTALL)

Record = tuple[int, list[str]]
"""The line on which a row begins, and its cells."""


@dataclass(frozen=True)
class _Layout:
    """How a table is written: its delimiter, where its header is, and whether cells are quoted."""

    delimiter: str
    header_line: int
    header: list[str]
    fit: float = 0
    """The share of the first rows that are as wide as the header."""
    quoted: bool = True


def read_table(file: TextIO, reading: Reading) -> Rows:
    csv.field_size_limit(2**31 - 1)
    layout = _find_layout(list(itertools.islice(file, _SAMPLE_LINES)), reading)
    if layout is None:
        return
    if layout.delimiter == "\t" and not _quotes_are_balanced(file, layout):
        # Spreadsheets quote cells. Programs that join them with tabs leave quotes as they are.
        layout = replace(layout, quoted=False)
        reading.notes.append("quotes taken as text")
    records = _records(file, layout, reading)
    _, header = next(records)
    names = _column_names(header, layout.header_line, reading)
    width = len(names)
    for line, cells in records:
        if not "".join(cells).strip(" \t\xa0\x1a") or _repeats(cells, header):
            continue
        if len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
            raise reading.error(line, _explain_width(len(cells), names, layout))
        task = dict(zip(names, cells, strict=False))
        if "" in task:
            # Pandas and R write their row numbers in a first column that has no name.
            if any(cells[n].strip() for n in range(1, width) if not names[n]):
                raise reading.error(line, "a cell's column has no name. Name it in the header.")
            del task[""]
        yield line, task


def _repeats(cells: list[str], header: list[str]) -> bool:
    return cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]


def _explain_width(count: int, names: list[str], layout: _Layout) -> str:
    cure = (
        f"Put a cell that holds {layout.delimiter!r} in double quotes, or set `header_line`"
        if count > len(names)
        else "Add the missing cells, or remove the row"
    )
    cells = "1 cell" if count == 1 else f"{count} cells"
    return (
        f"the row has {cells}, but the header on line "
        f"{layout.header_line} has {len(names)} ({', '.join(names)}). {cure}."
    )


def _column_names(header: list[str], line: int, reading: Reading) -> list[str]:
    names = [name.strip() for name in header[: _width(header)]]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise reading.error(line, f"{count} columns are named `{name}`. Rename one.")
    if line > 1:
        reading.notes.append(f"header on line {line}")
    return names


def _reader(file: TextIO, layout: _Layout) -> Any:
    """A reader whose first row is the header."""
    file.seek(0)
    return csv.reader(
        itertools.islice(file, layout.header_line - 1, None),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=_is_spaced(layout.header),
        strict=True,
    )


def _quotes_are_balanced(file: TextIO, layout: _Layout) -> bool:
    try:
        for _ in _reader(file, layout):
            pass
    except csv.Error:
        return False
    return True


def _records(file: TextIO, layout: _Layout, reading: Reading) -> Iterator[Record]:
    reader = _reader(file, layout)
    line = layout.header_line
    try:
        for cells in reader:
            yield line, cells
            line = layout.header_line + reader.line_num
    except csv.Error as error:
        raise reading.error(
            line,
            "a cell begins with a double quote, but does not end with one. Close it, and write a "
            'quote inside it as "".',
        ) from error


def _find_layout(lines: list[str], reading: Reading) -> _Layout | None:
    """Infers the delimiter and the header from the first lines. Returns None for an empty table."""
    source = reading.source
    delimiters = source.delimiter or _DELIMITERS
    if lines and (told := re.fullmatch(r'"?sep=([^"])"?\W*', lines[0], re.IGNORECASE)):
        delimiters, lines = source.delimiter or told[1], ["\n", *lines[1:]]
    if source.header_line:
        lines = ["\n"] * (source.header_line - 1) + lines[source.header_line - 1 :]
    tables = {delimiter: _sample(lines, delimiter) for delimiter in delimiters}
    if not all(tables.values()):
        return None

    layouts = []
    for delimiter, records in tables.items():
        place = 0 if source.header_line else _find_header(records)
        if place is not None and _width(header := records[place][1]) > 1:
            fits = [len(cells) >= _width(header) >= _width(cells) for _, cells in records[place:]]
            fit = sum(fits[1:]) / len(fits[1:]) if fits[1:] else 0
            layouts.append(_Layout(delimiter, records[place][0], header, fit))
    if not layouts:
        usual = "\t" if ".tsv" in str(source).lower() and "\t" in tables else delimiters[0]
        return _one_column(tables, usual, reading)

    def rank(layout: _Layout) -> tuple[float, int, bool, int]:
        # A tab is rarely part of a name, whereas a comma may be.
        return layout.fit, -layout.header_line, layout.delimiter == "\t", len(layout.header)

    return max(layouts, key=rank)


def _sample(lines: Iterable[str], delimiter: str) -> list[Record]:
    """The rows that are not blank."""
    reader = csv.reader(lines, delimiter=delimiter)
    records, line = [], 1
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if "".join("".join(cells).split()).strip(_DELIMITERS):
                records.append((line, cells))
            line = reader.line_num + 1
    return records


def _find_header(records: list[Record]) -> int | None:
    """The index of the record that looks like a header of several columns, if there is one."""
    widths = Counter(width for _, cells in records if (width := _width(cells)) > 1)
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    # A row that does not look like the header may be a title, or the header of a damaged table.
    # Rows below it count as candidates only after a blank line, which marks it as a title.
    doubtful = False
    for place, (line, cells) in enumerate(records[:_MAX_TITLE_LINES]):
        line_above, above = records[place - 1] if place else (0, [""])
        if line > line_above + 1:
            doubtful = doubtful and _is_lower_case(records[0][1])
        elif place and len(above) == 1 and _is_lower_case(above):
            return None  # That is the header of a single column.
        if _width(cells) > 1 and not doubtful and not _is_title(records, place):
            if _width(cells) >= usual and _are_names(cells):
                return place
            doubtful = not _is_remark(cells)
    first = next((place for place, (_, cells) in enumerate(records) if _width(cells) > 1), 0)
    return first if _are_names(records[first][1]) else None


def _is_title(records: list[Record], place: int) -> bool:
    """Whether a row of several cells is a phrase, such as `Tasks, March`, above the header."""
    (line, cells), *below = records[place : place + 3]
    if len(below) < 2 or _is_lower_case(cells) or not _are_names(below[0][1]):
        return False
    if _is_spaced(cells) and not any(_is_spaced(row) for _, row in below):
        return below[0][0] > line + 1 or _is_lower_case(below[0][1])
    return below[0][0] > line + 1 and _stands_out(below)


def _stands_out(records: list[Record]) -> bool:
    """Whether the first row is lower-case names, and the next is not."""
    return [_is_lower_case(cells) for _, cells in records[:2]] == [True, False]


def _is_spaced(cells: list[str]) -> bool:
    """Whether a space follows each delimiter, as in a sentence or a table that was typed."""
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _one_column(tables: dict[str, list[Record]], delimiter: str, reading: Reading) -> _Layout:
    """The layout of a table in which no delimiter gives a header of several columns."""
    records = tables[delimiter]
    line, cells = records[0]
    told = reading.source.header_line
    # A title stands apart from the header, or is a phrase above a single word.
    if not told and not _is_lower_case(cells):
        for place, (number, below) in enumerate(records[1:3], 1):
            apart = number > records[place - 1][0] + 1
            if _stands_out(records[place : place + 2]) and (
                apart or (place == 1 and " " in cells[0])
            ):
                line, cells = number, below
                break
    if not told and not (_width(cells) == 1 and _are_names(cells)):
        raise reading.error(
            line,
            f"expected the names of the columns, found `{delimiter.join(cells)[:60]}`. Add them, "
            "or say where they are, as in `tasks: {file: ..., header_line: 1}`.",
        )
    return _Layout(delimiter, line, cells)


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _are_names(cells: list[str]) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return all(map(_NAME.fullmatch, names)) and not _is_remark(cells) and not names[0].isdigit()


def _is_lower_case(cells: list[str]) -> bool:
    """Whether the cells are names as a programmer writes them, and so surely not a title."""
    return all(re.fullmatch(r"[a-z_][a-z0-9_]*|", cell.strip()) for cell in cells)


def _is_remark(cells: list[str]) -> bool:
    """Whether the row is a comment (`# ...`) or a label (`Source: ...`)."""
    return bool(re.match(r"#\s*\w|.*:(\s|$)", cells[0]))

"""Reads CSV and TSV. Every cell is text, exactly as it was written.

Only blank rows, repeats of the header and a title are passed over. A title is narrower than the
table or stands apart from it. A file that can be read in two ways is refused.
"""

import contextlib
import csv
import functools
import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, TextIO

from tunix_broker.tasks.readers.rows import TOO_LARGE, Reading, Rows
from tunix_common.errors import InputError
from tunix_common.rpc.limits import MAX_TASK_BYTES

_DELIMITERS = ",;\t|"
_SAMPLE_CHARACTERS, _SAMPLE_ROWS, _MAX_TITLE_ROWS = 1 << 20, 500, 20
_NAME = re.compile(r"(?=.*[^\W\d])(?!```|# \w)[^;\t|]{0,59}[^;\t|?.!]|\w+[?.]|#|\d{4}", re.DOTALL)
_TOTALS_OR_UNITS = re.compile(r"(?i)(grand )?total:?\t[\W\d]+|(\t(-|[(\[][^\t]{1,12}[)\]])?)+")
_OPEN_QUOTE = (
    "a cell begins with a double quote that is not closed. Mend it, or set `quoted: false`."
)


class _Row(NamedTuple):
    line: int
    cells: list[str]
    apart: bool  # Whether a blank row is above it.


def read_table(file: TextIO, reading: Reading) -> Rows:
    csv.field_size_limit(MAX_TASK_BYTES)
    if layout := _find_layout(file, reading):
        delimiter, header = layout
        if header.line > 1:
            reading.notes.append(f"header on line {header.line}")
        read = functools.partial(_tasks, file, reading, delimiter, header)
        is_tsv = reading.source.quoted is None and delimiter == "\t"
        if is_tsv and any('"' in line for line in reading.lines(file)):
            yield from read(_is_quoted(read, reading, _width(header.cells)))
        else:
            yield from read(reading.source.quoted is not False)


def _tasks(file: TextIO, reading: Reading, delimiter: str, header: _Row, quoted: bool) -> Rows:
    reader = csv.reader(
        itertools.islice(reading.lines(file), header.line - 1, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=bool(header.cells[1:]) and all(c[:1] == " " for c in header.cells[1:]),
        strict=True,
    )
    line = header.line
    try:
        first = next(reader)
        names = [name.strip() for name in first[: _width(first)]]
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise reading.error(line, f"{count} columns are named `{name}`. Rename one.")
        line = header.line + reader.line_num
        for cells in reader:
            is_blank = not "".join(cells).strip(" \t\xa0\x1a")
            if not is_blank and [cells[0].lstrip("\ufeff"), *cells[1:]] != first:
                if problem := _find_problem(cells, names, header.line, reading):
                    raise reading.error(line, f"{problem}, or set `header_line`.")
                # Pandas and R write their row numbers in a first column that has no name.
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = header.line + reader.line_num
    except csv.Error as error:
        raise reading.error(line, TOO_LARGE if "limit" in str(error) else _OPEN_QUOTE) from error


def _find_problem(cells: list[str], names: list[str], header: int, reading: Reading) -> str | None:
    if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
        return (
            f"the row has {len(cells)} cell{'s' if cells[1:] else ''}, but the header on line {header} "
            f"has {len(names)} ({', '.join(names)}). Mend it, quoting any cell that holds the delimiter"
        )
    if "" in names[1:] and any(cells[n].strip() for n in range(1, len(names)) if not names[n]):
        return "a cell's column has no name. Name it"
    if not reading.source.header_line and _TOTALS_OR_UNITS.fullmatch("\t".join(cells)):
        return "this looks like a row of totals or units. Remove it"
    return None


def _is_quoted(read: Callable[[bool], Rows], reading: Reading, width: int) -> bool:
    """Spreadsheets quote a TSV's cells. Programs that join them with tabs leave quotes as text."""
    counts = {}
    for quoted in (True, False):
        with contextlib.suppress(InputError):
            counts[quoted] = sum(1 for _ in read(quoted))
    if width > 1 and len(set(counts.values())) > 1:
        raise InputError(
            f"{reading.source} has {counts[False]} rows if its double quotes are text, and "
            f"{counts[True]} if they enclose cells. Set `quoted: false` or `quoted: true`."
        )
    if list(counts) == [False]:
        reading.notes.append("quotes taken as text")
    return next(iter(counts), True)


def _find_layout(file: TextIO, reading: Reading) -> tuple[str, _Row] | None:
    """Finds the delimiter and the header in the first rows. Returns None for an empty table."""
    source = reading.source
    delimiters, skipped = source.delimiter or _DELIMITERS, (source.header_line or 1) - 1
    if told := re.fullmatch(r'"?sep=([^"])"?\W*', next(reading.lines(file), ""), re.IGNORECASE):
        delimiters, skipped = source.delimiter or told[1], skipped or 1
    lines = itertools.islice(reading.lines(file), skipped, None)
    text = next(lines, "")[:_SAMPLE_CHARACTERS] + file.read(_SAMPLE_CHARACTERS)
    candidates = []
    for delimiter in delimiters:
        if not (rows := _sample(text, delimiter, skipped)):
            return None
        header, is_sure = (rows[0], True) if source.header_line else _find_header(rows)
        width, below = _width(header.cells), rows[rows.index(header) + 1 :]
        fit = sum(len(row.cells) >= width >= _width(row.cells) for row in below) / (len(below) or 1)
        # A tab is rarely part of a name, whereas a comma may be.
        rank = (fit, -header.line, delimiter == "\t", width)
        if width == 1 or not (source.header_line or _are_names(header)):
            rank = (-1, 0, delimiter == ("\t" if ".tsv" in str(source).lower() else ","), 0)
        candidates.append((rank, delimiter, header, is_sure))
    _, delimiter, header, is_sure = max(candidates, key=lambda candidate: candidate[0])
    if source.header_line or (is_sure and _are_names(header)):
        return delimiter, header
    raise reading.error(
        header.line,
        f"expected the names of the columns, but `{delimiter.join(header.cells)[:60]}` could be a "
        "title or a task. Say where they are, as in `tasks: {file: ..., header_line: 1}`.",
    )


def _sample(text: str, delimiter: str, skipped: int) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    rows, line, apart = [], skipped + 1, False
    for cells in itertools.islice(reader, _SAMPLE_ROWS):
        blank = not "".join("".join(cells).split()).strip(_DELIMITERS)
        if not blank:
            rows.append(_Row(line, cells, apart))
        line, apart = skipped + reader.line_num + 1, blank
    return rows


def _find_header(rows: list[_Row]) -> tuple[_Row, bool]:
    """Returns the likeliest header, and whether it is the only row that could be."""
    width = max(statistics.multimode(_width(row.cells) for row in rows))
    first = next(place for place, row in enumerate(rows) if _width(row.cells) >= width)
    header, *below = rows[first:]
    if first > _MAX_TITLE_ROWS or (first and not _is_title(rows[first - 1], header)):
        return _find_header(rows[:first])
    if _are_keys(header) or not below or (below[1:] and all(row.apart for row in below)):
        return header, True
    # A title that is as wide as the table can only end at a blank row.
    rival = next((row for row in below[:_MAX_TITLE_ROWS] if row.apart), below[0])
    stands_out = len(below) > 1 and list(filter(_are_keys, below)) == [rival]
    if not rival.apart:
        return header, not (stands_out and any(" " in cell.strip() for cell in header.cells))
    are_words = all(cell.strip().isidentifier() for cell in rival.cells if cell)
    if (stands_out and rival is below[0]) or (are_words and not _are_names(header)):
        return rival, True
    return header, not (stands_out or (are_words and rival is below[0]))


def _is_title(narrow: _Row, below: _Row) -> bool:
    """Whether a narrow row is a title, and not the header of rows that hold stray delimiters."""
    cells = narrow.cells[: _width(narrow.cells)]
    is_tidy = len(cells) > 1 and all(cell[:1].isalpha() for cell in cells)
    is_above_prose = not _are_keys(below) and any(cell[:1] == " " for cell in below.cells)
    return below.apart or not (_are_keys(narrow) or is_tidy or is_above_prose)


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _are_names(row: _Row) -> bool:
    """Whether the cells could name columns: they are neither sentences nor numbers."""
    names = [cell.strip() for cell in row.cells if cell.strip()]
    return all(map(_NAME.fullmatch, names)) and not names[0].isdigit()


def _are_keys(row: _Row) -> bool:
    """Whether the cells are names as a programmer writes them."""
    return all(re.fullmatch(r"[a-z_][a-z0-9_]*|", cell.strip()) for cell in row.cells)

"""CSV and its relatives."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from banditlib.core.errors import BanditError
from banditlib.core.notices import Code, Notice
from banditlib.formats.records import REJECT_TEXT_LENGTH, Reject
from banditlib.formats.table.columns import Raw, Wanted
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.text import MAX_LINE_CHARACTERS, BlockLines

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20
_MOST_LINES = 0.75  # Some rows may be faulty anyway.
_ESCAPE = re.compile(r"\\.")


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    names: list[str]


class _Misfit(NamedTuple):
    line: int
    fields: int  # 0 if a misplaced quote made the row unreadable.


class _Rows(NamedTuple):
    """The rows that start in one block."""

    lines: np.ndarray  # Where each row of `columns` starts.
    columns: dict[int, pa.Array]  # By place in the header.
    misfits: list[_Misfit]
    text: str  # The block, and any later ones that its last row reached into.
    unread: tuple[int, str] | None = None  # What is left of the last of those, as a block.


class DelimitedReader:
    """Reads one file. Every value stays text, so that ids keep their spelling."""

    def __init__(self, path: str, name: str, wanted: Wanted, settings: TableSettings) -> None:
        self._path = path
        self._name = name
        self._wanted = wanted
        self._settings = settings
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))

    def read(self, blocks: Iterator[tuple[int, str]]) -> Iterator[Raw | Reject | Notice]:
        _, first_block = next(blocks)
        *lines, rest = first_block.split("\n", _HEADER_WITHIN)
        header = self._find_header(lines)
        self._delimiter = header.delimiter
        self._width = len(header.names)
        self._places = self._wanted.locate(header.names, self._path)
        if not all(map(self._is_blank, lines[: header.lines_above])):
            yield Notice(Code.SKIPPED_LINES, self._name)

        header_line = header.lines_above + 1
        below_header = "\n".join([*lines[header_line:], rest])
        upcoming: tuple[int, str] | None = (header_line + 1, below_header)
        while upcoming is not None:
            first_line, block = upcoming
            block = self._with_doubled_quotes(block)
            rows = self._one_row_a_line(first_line, block)
            if rows is None:
                rows = self._rows_across_lines(first_line, block, blocks)
            block_lines = BlockLines(first_line, rows.text)
            for misfit in rows.misfits:
                text = block_lines.at(misfit.line)
                if not self._is_blank(text):
                    yield self._reject(misfit, text[:REJECT_TEXT_LENGTH])
            columns = {key: pc.utf8_trim_whitespace(rows.columns[place]) for key, place in self._places.items()}
            yield Raw(self._path, self._name, rows.lines, columns, block_lines, self._delimiter)
            upcoming = rows.unread or next(blocks, None)

    def _reject(self, misfit: _Misfit, text: str) -> Reject:
        if not misfit.fields:
            return Reject(self._path, misfit.line, "a quote is misplaced", "", text)
        reason = "the row has more or fewer fields than the header"
        return Reject(self._path, misfit.line, reason, f"{misfit.fields}, not {self._width}", text)

    def _find_header(self, lines: list[str]) -> _Header:
        """The first line and delimiter that give the required columns, or else the nearest miss."""
        tried = []
        for above, line in enumerate(lines):
            for delimiter in self._settings.delimiter or _DELIMITERS:
                reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
                tried.append(_Header(above, delimiter, next(reader, [])))
        header = min(tried, key=self._unlikeliness)
        if len(header.names) == 1 and len(self._wanted.required) > 1:
            only_name = header.names[0][:200]
            raise BanditError(
                f"{self._path}: the header {only_name!r} is one column; table.delimiter sets what separates them"
            )
        return header

    def _unlikeliness(self, header: _Header) -> tuple[int, bool, int, int, str]:
        """A key that sorts the likeliest header first."""
        missing = len(self._wanted.missing(header.names))
        is_title = missing == len(self._wanted.required) and len(header.names) < 2
        return missing, is_title, header.lines_above, -len(header.names), header.delimiter

    def _is_blank(self, line: str) -> bool:
        return not line.replace(self._delimiter, "").strip(' \t"\x1a')

    def _with_doubled_quotes(self, block: str) -> str:
        """Spark escapes a quote with a backslash. A reader's option for that would also eat those of other values."""
        if "\\" not in block or '\\"' not in block:
            return block
        inside = f"[^{re.escape(self._delimiter)}\\n]"
        quoted = re.compile(rf'(?<!{inside})"(?:[^"\\\n]++|\\.)*+"(?!{inside})')
        return quoted.sub(lambda value: _ESCAPE.sub(lambda pair: pair[0].replace('\\"', '""'), value[0]), block)

    def _one_row_a_line(self, first_line: int, block: str) -> _Rows | None:
        """The quick way, by Arrow. None unless each line is one row."""
        has_quotes = '"' in block  # One character is found far faster than three.
        if has_quotes and self._delimiter != " " and f'{self._delimiter} "' in block:
            return None  # Arrow takes a quote after a space for text.
        misfits = []

        def skip(row: Any) -> str:
            misfits.append(_Misfit(first_line + row.number - 1, row.actual_columns))
            return "skip"

        # A quote that is still open at the end swallows the added line, and so shows in the count.
        data = (block + "\n").encode()
        names = [str(place) for place in range(self._width)]
        used = {names[place]: pa.string() for place in self._places.values()}
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(data),
                arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                arrow_csv.ParseOptions(
                    delimiter=self._delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=skip,
                ),
                arrow_csv.ConvertOptions(column_types=used, include_columns=list(used)),
            )
        except pa.ArrowInvalid:
            return None
        line_count = data.count(b"\n")
        if len(table) + len(misfits) != line_count:
            return None

        # The added line is left out again.
        all_lines = first_line + np.arange(line_count - 1)
        lines = np.delete(all_lines, [misfit.line - first_line for misfit in misfits])
        columns = {int(name): table[name].combine_chunks()[:-1] for name in used}
        return _Rows(lines, columns, misfits, block)

    def _rows_across_lines(self, first_line: int, block: str, blocks: Iterator[tuple[int, str]]) -> _Rows:
        """For values that hold line breaks, where Arrow cannot say on which line a row starts."""
        texts = [block]
        available = block.count("\n")
        current = io.StringIO(block)

        taken: list[str] = []  # The lines of the row in hand.

        def lines() -> Iterator[str]:
            nonlocal current
            while True:
                for line in iter(current.readline, ""):
                    taken.append(line)
                    yield line
                if (following := next(blocks, None)) is None:
                    return
                texts.append(self._with_doubled_quotes(following[1]))
                current = io.StringIO(texts[-1])

        reader = csv.reader(lines(), delimiter=self._delimiter, skipinitialspace=self._delimiter != " ", strict=True)
        numbers = []
        misfits = []
        values: dict[int, list[str]] = {place: [] for place in self._places.values()}
        while reader.line_num < available:
            first = first_line + reader.line_num
            taken.clear()
            try:
                rows = [next(reader)]
            except csv.Error:
                rows = [[]]
            if len(taken) > 1 and (unquoted := self._as_whole_rows(taken)):
                rows = unquoted
            elif len(taken) > 1 and rows == [[]]:
                raise BanditError(f"{self._path}: line {first} opens a quote that is never closed")
            for number, row in enumerate(rows, first):
                if len(row) != self._width:
                    misfits.append(_Misfit(number, len(row)))
                    continue
                numbers.append(number)
                for place, column in values.items():
                    column.append(row[place])
        columns = {place: pa.array(column, pa.string()) for place, column in values.items()}
        # Going on until a row ends with a block would hold most of a file whose rows have many lines, as NumPy's do.
        rest = current.read()
        unread = (first_line + reader.line_num, rest) if rest else None
        return _Rows(np.array(numbers, np.int64), columns, misfits, "".join(texts), unread)

    def _as_whole_rows(self, lines: list[str]) -> list[list[str]] | None:
        """If the lines of a quoted value are whole rows by themselves, the file was written without quoting."""
        rows = [line.removesuffix("\n").split(self._delimiter) for line in lines]
        fitting = sum(len(row) == self._width for row in rows)
        are_rows = self._width > 1 and len(rows[0]) == self._width and fitting > _MOST_LINES * len(rows)
        return rows if are_rows else None

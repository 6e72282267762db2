"""Reads a CSV, TSV, JSON Lines or Parquet list into an Arrow table, however a spreadsheet saved it."""

import csv
import io
import itertools
import json
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.formats.image_files import why_unreadable
from input_pipeline.formats.listing import PARQUET, PHOTO_SUFFIXES, read_text
from input_pipeline.formats.tables.columns import is_named_image
from input_pipeline.formats.tables.table import array_of, arrow, standard
from input_pipeline.io.packages import require
from input_pipeline.schema import DataError

LINES_LOOKED_AT = 50
_SEPARATORS = [",", ";", "\t", "|"]
_SPACE_AFTER_A_PHOTO = re.compile(rf"({'|'.join(map(re.escape, PHOTO_SUFFIXES))}) +[^\s,;|]", re.IGNORECASE)
_DECIMAL_COMMA = r"^-?(\d+|\d{1,3}([.\s\x{a0}\x{202f}]\d{3})+),\d+$"
_QUOTATION = re.compile(r'\t"[^"\t\r\n]+"[^"\t\r\n]')

Cells = Sequence[str]


class Sheet(NamedTuple):
    """A list's rows.

    Attributes:
        values: A pyarrow.Table, whose columns are named in lower case.
        lines: Each row's number in the file.
        faults: Why each bad row cannot be used.
        is_text: Whether numbers come as text.
        unit: What `lines` counts.
    """

    values: Any
    lines: Sequence[int]
    faults: Mapping[int, str] = {}
    is_text: bool = False
    unit: str = "line"


def read_sheet(file: Path, encoding: str | None, first_row: Callable[[Sequence[Cells]], int]) -> Sheet:
    """Reads a list. `first_row` finds, among the top lines of a CSV, the first that is data."""
    if file.suffix.lower() in PARQUET:
        return _parquet(file)
    text = read_text(file, encoding)
    if file.suffix.lower() in (".jsonl", ".ndjson"):
        return _json_lines(text)
    separator = _separator(file, text)
    numbers, lines = _csv_lines(file, text, separator)
    top = [list(map(_bare, cells)) for cells in lines[:LINES_LOOKED_AT]]
    if (first := first_row(top)) >= len(lines):
        return Sheet(arrow().table({}), [])
    names, start = _header(file, top, first, numbers)
    rows, faults = lines[start:], dict[int, str]()
    if not names:
        names = [f"column {n + 1}" for n in range(max(map(len, rows)))]
    elif max(map(len, rows), default=0) > len(names):
        fault = (
            f"it has more cells than the header's {len(names)}; put a cell that holds the separator in quotes"
        )
        faults = {row: fault for row, cells in enumerate(rows) if any(map(_bare, cells[len(names) :]))}
    columns = itertools.chain(itertools.zip_longest(*rows, fillvalue=""), itertools.repeat([""] * len(rows)))
    values = {name: _cleaned(cells, separator) for name, cells in zip(names, columns, strict=False)}
    return Sheet(arrow().table(values), numbers[start:], faults, is_text=True)


def _separator(file: Path, text: str) -> str:
    top = "".join(itertools.islice(io.StringIO(text[:100_000].replace("\0", ""), None), LINES_LOOKED_AT))
    dialect = require("clevercsv").Detector().detect(top, delimiters=_SEPARATORS)
    if separator := getattr(dialect, "delimiter", None):
        return separator
    return " " if _SPACE_AFTER_A_PHOTO.search(top) else "\t" if file.suffix.lower() == ".tsv" else ","


def _csv_lines(file: Path, text: str, separator: str) -> tuple[list[int], list[Cells]]:
    """Returns the lines that are not empty, and their numbers."""
    # Tabs need no quotes, so a caption may well begin with a quotation.
    is_unquoted = separator == "\t" and _QUOTATION.search(text)
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    source = io.StringIO(text.replace("\0", ""), None)
    reader = csv.reader(source, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    numbers, lines, number = list[int](), list[Cells](), 1
    try:
        for cells in reader:
            if any(map(_bare, cells)):
                numbers.append(number)
                lines.append(tuple(cells))
            number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{file}, line {number}: {error}. Close its quotes, and write a quote within a cell as two."
        ) from None
    return numbers, lines


def _bare(cell: str) -> str:
    return "" if (text := cell.strip()) == "#N/A" else text


def _cleaned(cells: Cells, separator: str) -> Any:
    pa = arrow()
    column = pa.compute.utf8_normalize(pa.array(list(map(_bare, cells)), pa.string()), "NFC")
    if separator != ";":
        return column
    # Spreadsheets separate with semicolons where the comma is the decimal mark.
    digits = pa.compute.replace_substring_regex(column, r"[^-\d,]", "")
    is_number = pa.compute.match_substring_regex(column, _DECIMAL_COMMA)
    return pa.compute.if_else(is_number, pa.compute.replace_substring(digits, ",", "."), column)


def _header(file: Path, top: Sequence[Cells], first: int, numbers: Sequence[int]) -> tuple[list[str], int]:
    """Returns the columns' names, if there are any, and the first row of data.

    The header lies just above the data, and under any title.
    """
    filled = [sum(map(bool, cells)) for cells in top]
    least = min(statistics.mode(filled[first:] or [1]), 2)
    # pandas leaves its index column's name empty.
    above = [x for x in range(first) if filled[x] + (not top[x][0] and len(top[x]) == 2) >= least]
    if not above:
        return [], first
    header = max(above, key=lambda place: (any(map(is_named_image, top[place])), place))
    names = [cell.casefold() or f"unnamed {n + 1}" for n, cell in enumerate(top[header])]
    if twice := [name for name in names if names.count(name) > 1]:
        raise DataError(f"{file}, line {numbers[header]}: two columns are called {twice[0]!r}. Rename one.")
    return names, header + 1


def _json_lines(text: str) -> Sheet:
    records, numbers, faults = list[dict[str, Any]](), list[int](), dict[int, str]()
    for number, line in enumerate(io.StringIO(text, None), 1):
        if not line.strip():
            continue
        try:
            if not isinstance(record := json.loads(line), dict):
                raise ValueError(f"it is a {type(record).__name__}")
        except (ValueError, RecursionError) as error:
            record, reason = {}, getattr(error, "msg", error)
            faults[len(records)] = f"each line must be one JSON object ({reason})"
        records.append({key.strip().casefold(): value for key, value in record.items()})
        numbers.append(number)
    pa, names = arrow(), dict.fromkeys(name for record in records for name in record)
    values = {name: array_of([record.get(name) for record in records]) for name in names}
    values |= {
        k: pa.compute.utf8_normalize(v, "NFC") for k, v in values.items() if pa.types.is_string(v.type)
    }
    return Sheet(pa.table(values), numbers, faults)


def _parquet(file: Path) -> Sheet:
    try:
        table = require("pyarrow.parquet").ParquetFile(file).read()
    except (OSError, ValueError, arrow().ArrowException) as error:
        raise DataError(f"{file}: {why_unreadable(file, 'Parquet', error)}. Fetch it again.") from None
    values = {name.casefold(): standard(table[name].combine_chunks()) for name in table.column_names}
    return Sheet(arrow().table(values), range(len(table)), unit="row")

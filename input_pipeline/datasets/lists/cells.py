"""The cells of a CSV, TSV or JSON Lines file, however a spreadsheet saved it."""

import csv
import io
import itertools
import json
import logging
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.base.errors import DataError
from input_pipeline.base.packages import require
from input_pipeline.datasets.tables.choosing import is_named_image
from input_pipeline.photos.causes import IS_LFS_POINTER, LFS_POINTER

MOST_BYTES = 1 << 30
LINES_LOOKED_AT = 50
_ENCODINGS, _SEPARATORS = ["utf_8", "utf_16", "cp1252"], [",", ";", "\t", "|"]
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([.\s]\d{3})+),\d+")
_QUOTATION = re.compile(r'\t"[^"\t\r\n]+"[^"\t\r\n]')

_log = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int
    cells: Sequence[Any]
    fault: str = ""


class Sheet(NamedTuple):
    columns: list[str]  # in small letters
    lines: list[Line]
    is_text: bool


def read_sheet(file: Path, first_row: Callable[[list[Line]], int]) -> Sheet:
    """`first_row` finds, among the top lines of a CSV, the first that is data."""
    if file.stat().st_size > MOST_BYTES:
        raise DataError(f"{file} is larger than the limit of 1 GiB for a list. Use Parquet or WebDataset.")
    if (data := file.read_bytes()).startswith(LFS_POINTER):
        raise DataError(f"{file}: {IS_LFS_POINTER}.")
    # A list is no prose, so how likely each reading looks is left out of it: the first that decodes is taken.
    readings = require("charset_normalizer").from_bytes(data, cp_isolation=_ENCODINGS, threshold=100)
    decoded = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if decoded is None or data.startswith(b"PK\3\4"):
        raise DataError(f"{file} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    if decoded.encoding == "cp1252" and not data.isascii():
        _log.warning(
            "%s is not UTF-8, so it is read as Windows-1252. If names look wrong, save it as UTF-8.", file
        )
    if file.suffix.lower() in (".csv", ".tsv"):
        return _with_header(file, lines := _csv_lines(file, str(decoded)), first_row(lines[:LINES_LOOKED_AT]))
    return _json_lines(str(decoded))


def _csv_lines(file: Path, text: str) -> list[Line]:
    top = "".join(itertools.islice(io.StringIO(text[:100_000].replace("\0", ""), None), LINES_LOOKED_AT))
    dialect = require("clevercsv").Detector().detect(top, delimiters=_SEPARATORS)
    separator = getattr(dialect, "delimiter", None) or ("\t" if file.suffix.lower() == ".tsv" else ",")
    # Tabs need no quotes, so a caption may well begin with a quotation.
    is_unquoted = separator == "\t" and _QUOTATION.search(text)
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(
        io.StringIO(text, None), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    lines, number = [], 1
    try:
        for cells in reader:
            if any(cells := [_bare(cell) for cell in cells]):
                lines.append(Line(number, tuple(map(_with_a_point, cells) if separator == ";" else cells)))
            number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{file}, line {number}: {error}. Close its quotes, and write a quote within a cell as two."
        ) from None
    return lines


def _bare(cell: str) -> str:
    return "" if (text := cell.replace("\0", "").strip()) == "#N/A" else text


def _with_a_point(cell: str) -> str:
    """Spreadsheets separate with semicolons where the comma is the decimal mark."""
    return re.sub(r"[.\s]", "", cell).replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell


def _with_header(file: Path, lines: list[Line], first: int) -> Sheet:
    """The header lies just above the data, and under any title. Without one, columns are numbered."""
    if first >= len(lines):
        return Sheet([], [], True)
    width = max(_filled(line) for line in lines[first : first + LINES_LOOKED_AT])
    least = min(statistics.mode(map(_filled, lines[first : first + LINES_LOOKED_AT])), 2)
    above = [place for place in range(first) if _filled(lines[place]) >= least]
    if not above:
        return Sheet(
            [f"column {n + 1}" for n in range(max(width, len(lines[first].cells)))], lines[first:], True
        )
    header = max(above, key=lambda place: (any(map(is_named_image, lines[place].cells)), place))
    columns = [cell.casefold() or f"unnamed {n + 1}" for n, cell in enumerate(lines[header].cells)]
    if twice := [name for name in columns if columns.count(name) > 1]:
        raise DataError(
            f"{file}, line {lines[header].number}: two columns are called {twice[0]!r}. Rename one."
        )
    fault = (
        f"it has more cells than the header's {len(columns)}; put a cell that holds the separator in quotes"
    )
    rows = [x._replace(fault=fault) if any(x.cells[len(columns) :]) else x for x in lines[header + 1 :]]
    return Sheet(columns, rows, True)


def _filled(line: Line) -> int:
    return sum(map(bool, line.cells))


def _json_lines(text: str) -> Sheet:
    places, lines = dict[str, int](), []
    for number, line in enumerate(io.StringIO(text, None), 1):
        try:
            if not line.strip():
                continue
            if not isinstance(record := json.loads(line), dict):
                raise ValueError(f"it is a {type(record).__name__}")
        except (ValueError, RecursionError) as error:
            lines.append(
                Line(number, (), f"each line must be one JSON object ({getattr(error, 'msg', error)})")
            )
            continue
        values = {places.setdefault(key.strip().casefold(), len(places)): x for key, x in record.items()}
        lines.append(Line(number, tuple(map(values.get, range(len(places))))))
    return Sheet(list(places), lines, False)

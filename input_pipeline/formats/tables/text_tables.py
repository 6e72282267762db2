"""`.csv`, `.tsv`, `.jsonl` and `.ndjson` files of up to 1 GiB are read as tables.

A `.txt` file is read as a table too if you load it by its path, or if it is called `captions.txt`. Column
names are converted to lower case. Error messages count lines from 1.

**CSV dialects.** The separator is detected. It can be a comma, a semicolon, a tab, a vertical bar, or spaces
after a file name. With semicolons, a decimal comma is understood, so `1,5` is 1.5. Empty rows, and a title
above the header, are skipped. If there is no header, the columns are called `column 1`, `column 2` and so on.

**Encodings.** UTF-8 and UTF-16 are always read correctly. For other text, chardet chooses among the Windows
code pages for Western European, Cyrillic, Greek, Hebrew, Arabic, Chinese, Japanese and Korean text, and its
choice is logged. It can be wrong if the file has only a few short words, and it reads Central European,
Baltic and Turkish text as Western European. Pass `encoding` for such files.
"""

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

LINES_SAMPLED = 50
_SEPARATORS = [",", ";", "\t", "|"]
_SPACE_AFTER_IMAGE = re.compile(rf"({'|'.join(map(re.escape, PHOTO_SUFFIXES))}) +[^\s,;|]", re.IGNORECASE)
_DECIMAL_COMMA = r"^-?(\d+|\d{1,3}([.\s\x{a0}\x{202f}]\d{3})+),\d+$"
_CELL_STARTING_WITH_QUOTE = {
    "\t": re.compile(r'\t"[^"\t\r\n]+"[^"\t\r\n]'),
    "|": re.compile(r'\| ?"[^"|\r\n]+"[^"|\r\n]'),
}

Cells = Sequence[str]


class ParsedTable(NamedTuple):
    """The rows of a table file.

    Attributes:
        values: A pyarrow.Table, whose columns are named in lower case.
        line_numbers: Each row's number in the file.
        faults: The reason why each bad row cannot be used.
        is_text: Whether numbers arrive as strings.
        is_parquet: Whether the file has column types, and rows instead of lines.
    """

    values: Any
    line_numbers: Sequence[int]
    faults: Mapping[int, str] = {}
    is_text: bool = False
    is_parquet: bool = False


def read_table(file: Path, encoding: str | None, find_data: Callable[[Sequence[Cells]], int]) -> ParsedTable:
    """Reads a table file, in the format that its suffix gives.

    Args:
        file: The file.
        encoding: The encoding of its text, or None to detect it.
        find_data: Given the first lines of a CSV file, returns the index of the first one that is data.

    Raises:
        DataError: If the file cannot be parsed, or two columns have one name.
    """
    if file.suffix.lower() in PARQUET:
        return _read_parquet(file)
    text = read_text(file, encoding)
    if file.suffix.lower() in (".jsonl", ".ndjson"):
        return _parse_json_lines(text)
    return _parse_csv(file, text, find_data)


def _parse_csv(file: Path, text: str, find_data: Callable[[Sequence[Cells]], int]) -> ParsedTable:
    separator = _detect_separator(file, text)
    line_numbers, lines = _csv_lines(file, text, separator)
    top = [list(map(_strip_cell, cells)) for cells in lines[:LINES_SAMPLED]]
    first_data = find_data(top)
    if first_data >= len(lines):
        return ParsedTable(arrow().table({}), [])
    names, start = _find_header(file, top, first_data, line_numbers)
    rows = lines[start:]
    width = max(map(len, rows), default=0)
    names = names or [f"column {index + 1}" for index in range(width)]
    faults = {}
    if width > len(names):
        fault = f"it has more cells than the header's {len(names)}; quote any cell that holds the separator"
        faults = {row: fault for row, cells in enumerate(rows) if any(map(_strip_cell, cells[len(names) :]))}
    columns = itertools.chain(itertools.zip_longest(*rows, fillvalue=""), itertools.repeat([""] * len(rows)))
    values = {name: _string_column(cells, separator) for name, cells in zip(names, columns, strict=False)}
    return ParsedTable(arrow().table(values), line_numbers[start:], faults, is_text=True)


def _detect_separator(file: Path, text: str) -> str:
    top = "".join(itertools.islice(io.StringIO(text[:100_000].replace("\0", ""), None), LINES_SAMPLED))
    dialect = require("clevercsv").Detector().detect(top, delimiters=_SEPARATORS)
    if separator := getattr(dialect, "delimiter", None):
        return separator
    if _SPACE_AFTER_IMAGE.search(top):
        return " "
    return "\t" if file.suffix.lower() == ".tsv" else ","


def _csv_lines(file: Path, text: str, separator: str) -> tuple[list[int], list[Cells]]:
    """Returns the numbers of the lines that are not empty, and their cells."""
    # Cells between tabs or bars need no quoting, so a caption may simply begin with a quotation.
    is_unquoted = separator in _CELL_STARTING_WITH_QUOTE and _CELL_STARTING_WITH_QUOTE[separator].search(text)
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    source = io.StringIO(text.replace("\0", ""), None)
    reader = csv.reader(source, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    line_numbers, lines = list[int](), list[Cells]()
    number = 1
    try:
        for cells in reader:
            if any(map(_strip_cell, cells)):
                line_numbers.append(number)
                lines.append(tuple(cells))
            number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{file}, line {number}: {error}. Close its quotes, and double any quote inside a cell."
        ) from None
    return line_numbers, lines


def _strip_cell(cell: str) -> str:
    text = cell.strip()
    return "" if text == "#N/A" else text


def _string_column(cells: Cells, separator: str) -> Any:
    pa = arrow()
    column = pa.compute.utf8_normalize(pa.array(list(map(_strip_cell, cells)), pa.string()), "NFC")
    if separator != ";":
        return column
    # Spreadsheets separate cells with semicolons in locales whose decimal mark is the comma.
    digits = pa.compute.replace_substring_regex(column, r"[^-\d,]", "")
    is_number = pa.compute.match_substring_regex(column, _DECIMAL_COMMA)
    return pa.compute.if_else(is_number, pa.compute.replace_substring(digits, ",", "."), column)


def _find_header(
    file: Path, top: Sequence[Cells], first_data: int, line_numbers: Sequence[int]
) -> tuple[list[str], int]:
    """Returns the columns' names, which are empty if there is no header, and the first line of data.

    The header lies above the data and below any title. A title is told apart by having only one cell.
    """
    filled = [sum(map(bool, cells)) for cells in top]
    min_filled = min(statistics.mode(filled[first_data:] or [1]), 2)

    def may_be_header(line: int) -> bool:
        has_pandas_index = len(top[line]) == 2 and not top[line][0]  # pandas leaves that column unnamed.
        return filled[line] + int(has_pandas_index) >= min_filled

    candidates = list(filter(may_be_header, range(first_data)))
    if not candidates:
        return [], first_data
    header = max(candidates, key=lambda line: (any(map(is_named_image, top[line])), line))
    names = [cell.casefold() or f"unnamed {index + 1}" for index, cell in enumerate(top[header])]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DataError(
            f"{file}, line {line_numbers[header]}: two columns are called {repeated[0]!r}. Rename one."
        )
    return names, header + 1


def _parse_json_lines(text: str) -> ParsedTable:
    records, line_numbers, faults = list[dict[str, Any]](), list[int](), dict[int, str]()
    for number, line in enumerate(io.StringIO(text, None), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError(f"it is a {type(record).__name__}")
        except (ValueError, RecursionError) as error:
            record = {}
            faults[len(records)] = f"each line must be one JSON object ({getattr(error, 'msg', error)})"
        records.append({key.strip().casefold(): value for key, value in record.items()})
        line_numbers.append(number)
    pa, values = arrow(), {}
    for name in dict.fromkeys(name for record in records for name in record):
        column = array_of([record.get(name) for record in records])
        values[name] = pa.compute.utf8_normalize(column, "NFC") if pa.types.is_string(column.type) else column
    return ParsedTable(pa.table(values), line_numbers, faults)


def _read_parquet(file: Path) -> ParsedTable:
    try:
        table = require("pyarrow.parquet").ParquetFile(file).read()
    except (OSError, ValueError, arrow().ArrowException) as error:
        raise DataError(f"{file}: {why_unreadable(file, 'Parquet', error)}. Fetch it again.") from None
    values = {name.casefold(): standard(table[name].combine_chunks()) for name in table.column_names}
    return ParsedTable(arrow().table(values), range(len(table)), is_parquet=True)

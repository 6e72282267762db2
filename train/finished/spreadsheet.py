"""A CSV whose text a spreadsheet shows as it is, and never runs."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH = "|".join([*_MONTHS, "sept", *(month[:3] for month in _MONTHS)])  # the longest spelling first
_SHOWN_ALIKE = re.compile(r"0|[1-9][0-9]{0,10}")
# The possessive quantifiers never backtrack, so matching takes linear time.
_TAKEN_FOR_MORE = re.compile(
    rf"""\s*+(?:
        [=+\-@'\uff1d\uff0b\uff0d\uff20].*  # a formula, or what would pass for our own mark
        | \#.*  # an error value, such as N/A or DIV/0!, whose names depend on the language
        | (?=\D*+\d)(?:{_MONTH}|[ap]m|[\d\s.,:/%()$\u20ac\xa3+\-e])++  # a number, a date or a time
        | (?:true | false) \s*+
    )""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def as_csv(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> bytes:
    """Text is in quotes, so that no separator of another locale splits it."""
    writer = csv.writer(file := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(column, "")) for column in columns] for row in rows)
    text = file.getvalue()
    # Excel needs the mark to read anything beyond ASCII as UTF-8.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig", errors="backslashreplace")


def _as_text(cell: Any) -> Any:
    if not isinstance(cell, str) or _SHOWN_ALIKE.fullmatch(cell):
        return cell
    return f"'{cell}" if _TAKEN_FOR_MORE.fullmatch(cell) or cell.startswith(("\t", "\r")) else cell

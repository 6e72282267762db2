"""Every format gives its captions as the field `"caption"`, which `ip.tokenize` turns into tokens.

**The caption column.** `caption=` names one column, or several. Without that argument, the first of these
that the table has is used:

1. `caption`.
2. A series such as `caption_0` to `caption_4`.
3. `captions`.
4. `text`, `txt` or `prompt`.
5. `comment`, `comments`, `sentence`, `sentences`, `texts`, `prompts`, or a WebDataset `.json` member that
   holds a list, unless that column could be the label.

If two columns have the same rank, such as `text` and `prompt`, there is no `"caption"` until you choose. The
chosen column also remains a field under its own name. If you choose another column than `caption`, that one
becomes `source_caption`. `caption=""` chooses no column and joins no rows.

**One caption or several.** The field holds either a string for each example, or a tuple of any length:

- A column of strings gives strings. An empty cell gives the empty string.
- A column of lists gives tuples, without the empty and missing items. Some of its cells can be single
  strings. In a CSV file, a list is written as JSON, Python or NumPy prints it, such as `["a dog", "a pet"]`.
- Several columns give tuples, in the order of the columns.
- With `caption_lines=True`, a text gives a tuple of its non-blank lines.
- A table with a row for each caption, as Flickr8k and Flickr30k have, gives tuples. The rows of each image
  are joined into one example, which takes the place of the first of them.

**When rows are joined.** Each split is considered separately. Its rows are joined only if some image has two
different captions, and the rows of each image differ only in their captions and in counters such as `id`,
`caption_id` or `comment_number`. A counter keeps the value of the first row. If the rows are not joined, a
recipe's held-out split still keeps the rows of one image together.

In a Parquet file that contains its images, rows are joined if their images have the same bytes, but only if
most of the first 64 rows share an image with another of those rows. WebDataset samples and the rows of NumPy
arrays are never joined.
"""

# columns.py chooses the caption columns. This module reads them, and joins the rows.

import ast
import collections
import contextlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from input_pipeline.formats.image_files import PhotoFile
from input_pipeline.formats.tables.summary import ColumnSummary, as_texts, to_stored
from input_pipeline.formats.tables.table import Batch, PathTable, Table
from input_pipeline.schema import CAPTION, Rows

_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_WRITTEN_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})[\s,]*+)*+\]")
_IMAGES_SAMPLED = 64


class Captions(NamedTuple):
    """Says how to read a table's captions.

    Attributes:
        columns: The columns that hold them.
        is_list: Whether an example gets a tuple of captions, and not one string.
        has_written_lists: Whether a cell spells out a list, such as `["a dog", "a pet"]`, as in a CSV file.
        by_line: Whether each line of a text is a caption.
    """

    columns: Sequence[str]
    is_list: bool
    has_written_lists: bool
    by_line: bool

    def read(self, batch: Batch) -> np.ndarray:
        """Returns each row's caption, or its tuple of captions."""
        arrays = list(map(batch.column, self.columns))
        if not self.is_list:
            return to_stored(arrays[0], np.dtype(str))
        rows = zip(*(array.to_pylist() for array in arrays), strict=True)
        return np.fromiter(map(self._captions_in, rows), object, batch.size)

    def _captions_in(self, cells: Iterable[Any]) -> tuple[str, ...]:
        if self.has_written_lists:
            cells = map(_as_list_if_written, cells)
        texts = tuple(text for cell in cells for text in as_texts(cell))
        if self.by_line:
            return as_texts([line.strip() for text in texts for line in text.splitlines()])
        return texts


def infer_captions(columns: Mapping[str, ColumnSummary], *, is_text: bool, by_line: bool) -> Captions:
    """Returns how to read the captions in these columns.

    Args:
        columns: What each column of captions holds.
        is_text: Whether the table's cells can only be strings, so that a list has to be spelt out.
        by_line: `load`'s `caption_lines`.
    """
    cells = (_as_list_if_written(cell) for column in columns.values() for cell in column.counts)
    has_written_lists = is_text and any(isinstance(cell, list) and cell for cell in cells)
    has_lists = has_written_lists or any(column.has_text_lists for column in columns.values())
    return Captions(list(columns), by_line or has_lists or len(columns) > 1, has_written_lists, by_line)


def _as_list_if_written(cell: Any) -> Any:
    """Returns the list of strings that a cell spells out as JSON, Python or NumPy does, or else the cell."""
    if isinstance(cell, str) and _WRITTEN_LIST.fullmatch(cell):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
        with contextlib.suppress(ValueError, SyntaxError):
            # NumPy prints no commas, and Python would run such strings together, so each is parsed alone.
            return [ast.literal_eval(text) for text in _QUOTED.findall(cell)]
    return cell


class JoinedRows(NamedTuple):
    """Says how the rows that share an image become one example, which takes the place of the first of them.

    Attributes:
        is_first: For each of the table's rows, whether it is the first with its image.
        texts: For each field of captions, each row's tuple. A first row has those of the later ones too.
    """

    is_first: np.ndarray
    texts: Rows


def joined_rows(
    table: Table,
    images: Sequence[str],
    read: Callable[[Batch], tuple[Rows, Mapping[int, str]]],
    texts: Collection[str],
    counters: Collection[str],
) -> JoinedRows | None:
    """Finds the rows that give more captions for the image of an earlier row.

    Args:
        table: The table.
        images: The column of the main image, and then those that are paired with it.
        read: Returns a batch's fields and its bad rows. A bad row is never joined to another.
        texts: The fields that hold the captions.
        counters: The fields that only number the rows or the captions.

    Returns:
        How to join the rows, or None if each stays an example. That is so if no image has several different
        captions, or if the rows of one image differ in any other field, as those of its boxes would.
    """
    if not _repeats_images(table, images[0]):
        return None
    firsts: dict[Hashable, tuple[int, Hashable]] = {}  # Each image's first row, and that row's other fields.
    is_first: list[bool] = []
    gathered: dict[str, list[list[str]]] = {name: [] for name in texts}
    has_several = False
    for batch in table.batches(images, with_files=True):
        values, faults = read(batch)
        others = [_comparable(rows) for name, rows in values.items() if name not in {*texts, *counters}]
        files = [batch.files.get(name) or [None] * batch.size for name in images]
        for row in range(batch.size):
            first = own_row = len(is_first)
            if row not in faults and (image := files[0][row]) and not image.fault:
                fields = (*(each[row] for each in others), *(_identity(each[row]) for each in files[1:]))
                first, first_fields = firsts.setdefault(_identity(image), (own_row, fields))
                if fields != first_fields:
                    return None
            is_first.append(first == own_row)
            for name, column in gathered.items():
                column.append([])
                column[first] += as_texts(values[name][row])
            if first != own_row and not has_several:
                has_several = len(set(gathered[CAPTION][first])) > 1
    if not has_several:
        return None
    joined = {name: np.fromiter(map(tuple, column), object) for name, column in gathered.items()}
    return JoinedRows(np.array(is_first), joined)


def _repeats_images(table: Table, column: str) -> bool:
    """Returns whether the table may have a row for each caption.

    A table that holds its images would have to be read once more to tell. So most of its first rows must
    show it, and an image that is there twice by accident changes nothing.
    """
    if isinstance(table, PathTable):
        return table.repeats_images
    if not table.may_have_row_per_caption:
        return False
    counts = collections.Counter(map(_identity, itertools.islice(table.sample(column), _IMAGES_SAMPLED)))
    return 2 * sum(count for count in counts.values() if count > 1) > counts.total()


def _identity(file: PhotoFile | None) -> Hashable:
    """Returns a value that is equal for two rows' images if they are one file, or have the same bytes."""
    if file is None or file.data is None:
        return file and file.path
    return xxhash.xxh3_128_digest(file.data.tobytes() if file.is_array else file.data)


def _comparable(rows: np.ndarray) -> list[Hashable]:
    """Returns a value for each row that is equal for equal rows, even if they hold NaN."""
    if rows.dtype.hasobject:
        return rows.tolist()
    return [rows[row : row + 1].tobytes() for row in range(len(rows))]

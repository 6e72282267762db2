"""A table can hold boxes in a column of objects, or in one row for each box.

**A column of objects.** Hugging Face data sets have a column such as `objects`, in Parquet files or in a
`metadata.jsonl` beside the images. Each cell is a record of lists or a list of records, with the key `bbox`
and a key such as `category` or `label`. Separate columns of lists work too. Such tables do not say what the
four numbers are, so you must pass `box_format`. For a `datasets.Dataset` object, use `ip.as_source`.

**A row for each box.** The rows of each image are joined into one example.

- Corner columns such as `xmin, ymin, xmax, ymax` need no `box_format`. Columns such as `x, y, w, h`, or a
  single `bbox` column, do.
- `label=` names the column of the boxes' classes, unless it has a name such as `class` or `label`.
- A row whose box is blank stands for an image without objects.
- Other columns are kept only if they have the same value in all the rows of each image.
- If no image has more than one row, the table is read as boxes only if you pass `box_format`.

The boxes' classes are numbered as labels are, so `Cat` and `cat` are one class. `class_names` sets their
order, or names numbered classes.
"""

import collections
import copy
import dataclasses
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from input_pipeline.formats.dataset import Request
from input_pipeline.formats.tables import columns
from input_pipeline.formats.tables.labels import box_classes
from input_pipeline.formats.tables.summary import is_missing, number_or_cell, summarize
from input_pipeline.formats.tables.table import Array, Missing, PathTable, Table, arrow, is_list
from input_pipeline.schema import BOX_LABELS, BOXES, AmbiguityError
from input_pipeline.sources.boxes import Annotation, BoxCoding, coding_for, keys_in, values_in

_CORNERS = (
    "xmin ymin xmax ymax",
    "x1 y1 x2 y2",
    "x0 y0 x1 y1",
    "left top right bottom",
    "minx miny maxx maxy",
)
_POINTS = ("xmin ymin", "left top", "x y", "cx cy", "xc yc", "xcenter ycenter", "centerx centery")
_FOUR_COLUMNS = (*_CORNERS, *(f"{point} {size}" for size in ("w h", "width height") for point in _POINTS))
_SUGGESTED_FORMATS = {
    "left, top, width and height": "xywh",
    "left, top, right and bottom": "xyxy",
    "the centre and the size, as fractions": "rel_cxcywh",
}

_log = logging.getLogger(__name__)


def with_boxes(tables: Sequence[Table], request: Request) -> list[Table]:
    """Returns each split's table with its `boxes`, or the tables as they are if their columns show none.

    Raises:
        AmbiguityError: If the columns do not say what a box's four numbers are, or which is its class.
    """
    first = tables[0].first_values() if request.box_format != "" and not tables[0].boxes else {}
    is_asked_for = bool(request.box_format or request.box_column)
    given = [columns.find_or_raise(request.box_column, first, "box")] if request.box_column and first else []
    keys = keys_in(first) | ({BOXES: given[0]} if given else {})
    records = [name for name in given or first if BOXES in keys_in(_members(first[name].type))]
    cell = first[keys[BOXES]].type if BOXES in keys else None
    is_nested = cell is not None and is_list(cell) and is_list(cell.value_type)
    if records or (is_nested and (is_asked_for or not hasattr(cell, "list_size"))):
        used = {"": records[0]} if records else {k: v for k, v in keys.items() if is_list(first[v].type)}
        box_format = _box_format(request, tables[0], records[:1] or [keys[BOXES]])
        return _with_lists(tables, used, box_format, request)
    names, are_corners = ([keys[BOXES]], False) if given else _box_columns(first, keys)
    paths = [table for table in tables if isinstance(table, PathTable)]
    if not (names and paths and (is_asked_for or any(table.repeats_images for table in paths))):
        return list(tables)
    if are_corners and request.box_format not in (None, "xyxy", "rel_xyxy", "voc"):
        raise ValueError(f"The columns {', '.join(names)} are corners. Use box_format xyxy, rel_xyxy or voc.")
    box_format = _box_format(request, tables[0], names) if request.box_format or not are_corners else "xyxy"
    return list(_with_rows_joined(paths, names, keys, box_format, request))


def _members(arrow_type: Any) -> list[str]:
    """Returns the names in a record of lists or a list of records."""
    inner = arrow_type.value_type if is_list(arrow_type) else arrow_type
    return [member.name for member in inner] if arrow().types.is_struct(inner) else []


def _box_columns(first: Mapping[str, Array], keys: Mapping[str, str]) -> tuple[list[str], bool]:
    """Returns the four columns of one box, or its one column, and whether they are named as corners."""
    for prefix in ("bbox", "box", "bndbox", "bb", ""):
        for pattern in _FOUR_COLUMNS:
            names = list(filter(None, (columns.find(prefix + word, first) for word in pattern.split())))
            if len(names) == 4:
                return names, pattern in _CORNERS
    return [keys[BOXES]] if BOXES in keys else [], False


def _box_format(request: Request, table: Table, names: Sequence[str]) -> str:
    if request.box_format:
        return request.box_format
    raise AmbiguityError(
        f"{table.sources[0]} has boxes in {', '.join(map(repr, names))}, but does not say what their four "
        "numbers are.",
        *((f"If they are {meaning}", {"box_format": name}) for meaning, name in _SUGGESTED_FORMATS.items()),
        ("To load it without boxes", {"box_format": ""}),
    )


def _with_lists(
    tables: Sequence[Table], used: Mapping[str, str], box_format: str, request: Request
) -> list[Table]:
    """Gives boxes to the tables with the `used` columns: one for each field, or one of records under ""."""

    def annotations_of(table: Table) -> list[Annotation]:
        found: list[Annotation] = []
        for batch in table.batches(table.image_columns(), with_files=False):
            cells = {field: batch.column(name).to_pylist() for field, name in used.items()}
            objects = cells.get("") or ({k: v[row] for k, v in cells.items()} for row in range(batch.size))
            found += map(Annotation, map(values_in, objects))
        return found

    @functools.cache
    def read() -> tuple[BoxCoding, list[list[Annotation]]]:
        annotations, declared = list(map(annotations_of, tables)), tables[0].class_names
        names = declared.get(used.get(BOX_LABELS) or f"{used.get('')}/{BOX_LABELS}")
        return _coding(annotations, box_format, names, request), annotations

    copies = list(map(copy.copy, tables))
    for number, table in enumerate(copies):
        if (used.get("") or used[BOXES]) in table.first_values():
            table.boxes = functools.partial(_one_split, read, number)
            table.box_columns = list(used.values())
    return copies


def _coding(
    splits: Sequence[Sequence[Annotation]], box_format: str, declared: Sequence[str] | None, request: Request
) -> BoxCoding:
    """Returns one coding for the annotations of every split, so that their classes agree."""
    classes = functools.partial(box_classes, declared=declared, given=request.class_names)
    return coding_for([each for own in splits for each in own], box_format, classes, request.keypoint_names)


def _one_split(read: Any, number: int) -> tuple[BoxCoding, list[Annotation]]:
    coding, annotations = read()
    return coding, annotations[number]


def _with_rows_joined(
    tables: Sequence[PathTable], names: list[str], keys: dict[str, str], box_format: str, request: Request
) -> list[PathTable]:
    """Joins each image's rows into one example. Other columns are kept if they describe whole images."""
    labels = _class_column(tables[0], names, keys.get(BOX_LABELS), request)
    keys = {field: name for field, name in keys.items() if field not in (BOXES, BOX_LABELS)}
    keys |= {BOX_LABELS: labels[0]} if labels else {}
    groups = list(map(_rows_by_image, tables))
    has_boxes = [{*names, *keys.values()} <= {*table.values.column_names} for table in tables]
    varying = set[str]()
    for table, own in zip(tables, groups, strict=True):
        for name in {*table.values.column_names} - {*names, *keys.values()}:
            cells = table.values[name].to_pylist()
            if any(cells[row] != cells[rows[0]] for rows in own for row in rows[1:]):
                varying.add(name)
    if varying:
        _log.info("Left out the columns that differ among an image's boxes: %s.", ", ".join(sorted(varying)))

    @functools.cache
    def read() -> tuple[BoxCoding, list[list[Annotation]]]:
        parts = zip(tables, groups, has_boxes, strict=True)
        annotations = [_annotations(table, own, names, keys) if has else [] for table, own, has in parts]
        coding = _coding(annotations, box_format, None, request)._replace(is_upright=False)
        return coding._replace(size_rule="stale" if request.box_format else "unscaled"), annotations

    joined = []
    for number, (table, own) in enumerate(zip(tables, groups, strict=True)):
        firsts = [rows[0] for rows in own]
        kept = [name for name in table.values.column_names if name not in {*varying, *names, *keys.values()}]
        faults = {n: table.faults[row] for n, rows in enumerate(own) for row in rows if row in table.faults}
        new = _select_rows(table, firsts, kept)
        new.faults, new.label = faults, []
        new.boxes = functools.partial(_one_split, read, number) if has_boxes[number] else None
        joined.append(new)
    return joined


def _select_rows(table: PathTable, rows: Sequence[int], names: Sequence[str]) -> PathTable:
    """Returns a table of some rows, with the table's image files and the columns in `names`."""
    place = table.place or str

    def find_files(column: str) -> Sequence[str | Missing]:
        paths = table.paths_in(column)
        return [paths[row] for row in rows]

    selected = dataclasses.replace(
        table,
        values=table.values.select(names).take(rows),
        paths={column: find_files(column) for column in table.paths},
        place=lambda row: place(rows[row]),
        find_files=find_files,
    )
    selected.is_text, selected.keeps_types = table.is_text, table.keeps_types
    return selected


def _class_column(table: PathTable, names: Sequence[str], named: str | None, request: Request) -> list[str]:
    """Returns a list of the column that gives each box's class, which is empty if all have one class."""
    present = table.values.column_names
    if request.label is not None:
        return [
            columns.find_or_raise(x, present, "label") for x in columns.given_labels(request.label, present)
        ]
    if named:
        return [named]
    summaries = summarize(table, (), count_all=lambda _: False).columns
    others = {
        k: v for k, v in summaries.items() if k not in {*names, request.group, *keys_in(present).values()}
    }
    candidates = [*columns.label_candidates(others, ())[0], *{"name"}.intersection(others)]
    if len(candidates) == 1 and columns.is_named_label(candidates[0]):
        return candidates
    if candidates:
        raise AmbiguityError(
            f"{table.sources[0]} does not say which column has the boxes' classes.",
            *((f"If it is {name!r}", {"label": name}) for name in dict.fromkeys(candidates)),
            ("If all have one class", {"label": ""}),
        )
    return []


def _rows_by_image(table: PathTable) -> list[list[int]]:
    groups = collections.defaultdict[Any, list[int]](list)
    for row, path in enumerate(table.images):
        groups[path if isinstance(path, str) else row].append(row)
    return list(groups.values())


def _annotations(
    table: PathTable, groups: Sequence[Sequence[int]], names: Sequence[str], keys: Mapping[str, str]
) -> list[Annotation]:
    """Returns the annotation of each group of rows. A row whose box is blank stands for no object."""
    boxes: list[Any] = list(zip(*(table.values[name].to_pylist() for name in names), strict=True))
    if len(names) == 1:  # The cell is a list, or spells one out.
        boxes = [
            re.findall(r"[^\s,;()\[\]]+", cell) if isinstance(cell, str) else cell or () for (cell,) in boxes
        ]
    cells = {field: table.values[name].to_pylist() for field, name in keys.items()}
    cells = {k: v if k == BOX_LABELS else [number_or_cell(x or 0) for x in v] for k, v in cells.items()}
    cells[BOXES] = [list(map(number_or_cell, box)) for box in boxes]
    sides = [columns.find(side, table.values.column_names) for side in ("height", "width")]
    sizes = [
        list(map(number_or_cell, table.values[side].to_pylist()))
        for side in sides
        if side and side not in names
    ]
    annotations, place = [], table.place or str
    for rows in groups:
        used = [row for row in rows if not all(map(is_missing, boxes[row]))]
        values = {field: [column[row] for row in used] for field, column in cells.items()}
        size = tuple(side[rows[0]] for side in sizes) if len(sizes) == 2 else None
        annotations.append(Annotation(values, "the box in", list(map(place, used)), size))
    return annotations

"""Boxes can come from one annotation file for each image, in Pascal VOC's XML or YOLO's text format.

**Pascal VOC.** Load the folder. Besides the published layout, the XML files can lie beside their images, or
in `annotations/` beside `images/`.

- Pixels are counted from 1.
- The classes are the names in all the splits, sorted, or else `class_names`. Names are compared as string
  labels in tables are, so `Cat` and `cat` are one class.
- An image without an XML file is a bad row, unless no image of its split has one.
- If the folder also has masks, those are loaded. Pass `box_format="voc"` to load the boxes instead.

**YOLO.** Load the folder, or its YAML file. The text files lie in `labels/` beside `images/`, or among the
images.

- The class names come from the YAML file or from `classes.txt`.
- The YAML file's `train`, `val` and `test` give the splits. Without them, the folders do.
- An image without a text file has no objects. If there are also text files that match no image and seem meant
  for those images, `load` raises a `DataError`.
- A polygon is replaced by its bounding box, and a repeated line counts once. Keypoints are read if the YAML
  file has `kpt_shape`.

**Other layouts.** Give a template for the field `boxes`, as in
`files={"image": "{label}/{name}.jpg", "boxes": "{label}/{name}.xml"}`. If the images seem to be in class
folders, their boxes are read only with such a template, or if you pass `box_format`.

**Clipping.** Pascal VOC boxes and relative boxes are clipped to the image, and all others are kept as
written. "Boxes and keypoints", in the reference for sources, says which annotations are rejected.

**Resized images.** The image size in an XML or CSV file is often out of date, so the image's actual size is
used. If the declared size has the same aspect ratio at another scale, the boxes may be at that scale too, so
`load` raises a `DataError`. Pass any `box_format` to confirm that the boxes fit the images as they are.

**EXIF tags.** Boxes from YOLO, Hugging Face and arrays refer to the upright image. In other formats, an image
that an EXIF tag turns raises a `DataError`, unless its declared size shows that the boxes were drawn upright.
Pass `use_exif=True` if they were, and `use_exif=False` if they were drawn on the pixels as stored.
"""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np

from input_pipeline.formats.dataset import Request
from input_pipeline.formats.listing import name_of, read_text
from input_pipeline.formats.tables.labels import box_classes
from input_pipeline.formats.tables.summary import number_or_cell, parse_number
from input_pipeline.formats.tables.table import Missing
from input_pipeline.formats.templates import escaped
from input_pipeline.io.packages import require
from input_pipeline.schema import BOX_LABELS, BOXES, KEYPOINTS, AmbiguityError, DataError
from input_pipeline.sources.boxes import Annotation, BoxCoding

_YAML = (".yaml", ".yml")
_CLASS_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_SPLIT_KEYS = {"train": "train", "validation": "val", "test": "test"}

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Request | None:
    """Recognises YOLO's YAML file, and returns the request for the folder that it describes."""
    files = [] if request.listing else request.files(_YAML)
    if len(files) != 1 or not (content := _read_yaml(files[0], request)):
        return None
    root = files[0].parent / str(content.get("path") or "")
    return dataclasses.replace(
        request, path=root.resolve() if root.is_dir() else files[0].parent, yaml=files[0]
    )


def _read_yaml(file: Path, request: Request) -> dict[str, Any]:
    """Returns a YAML file's content if it has YOLO's "names", and otherwise nothing."""
    yaml, text = require("yaml"), read_text(file, request.encoding)
    try:
        content = yaml.safe_load(text) if re.search(r"(?m)(^|[{,]\s*)\W?names\W?\s*:", text) else None
    except yaml.YAMLError as error:
        ignore = ("If it is not part of the data", {"ignore": [escaped(file.name)]})
        fixes = [ignore] if request.listing else []
        raise AmbiguityError(f"{file} is not YAML ({error}). Fix it.", *fixes) from None
    return content if isinstance(content, dict) and isinstance(content.get("names"), list | dict) else {}


def yolo_description(request: Request) -> tuple[list[Path], dict[str, Any]]:
    """Returns the folder's YAML files or lists of classes, and what they say."""
    listing = request.listing
    assert listing
    files = [request.yaml] if request.yaml else [listing.root / x for x in listing.with_suffix(_YAML)]
    found = {file: content for file in files if (content := _read_yaml(file, request))}
    lists = [listing.root / file for file in listing.others if name_of(file).lower() in _CLASS_LISTS]
    found = found or {x: {"names": read_text(x, request.encoding).strip().splitlines()} for x in lists}
    first, *others = list(found) or [listing.root]
    keys = ["names", *_SPLIT_KEYS.values()]
    if differing := [x for x in others if any(found[x].get(key) != found[first].get(key) for key in keys)]:
        ignore = [escaped(file.relative_to(listing.root).as_posix()) for file in differing]
        cause = f"{first} and {differing[0]} give different classes or splits."
        raise AmbiguityError(cause, ("If the first is right", {"ignore": ignore}))
    return [*found, *lists], found.get(first, {})


def yolo_splits(request: Request, *, has_split_folders: bool) -> dict[str, list[str]]:
    """Returns the folders or lists that the YAML gives each split, relative to the data set's folder.

    Raises:
        DataError: If one is missing, unless the user named a folder whose split folders can be used.
    """
    (files, content), splits = yolo_description(request), dict[str, list[str]]()
    root = Path(str(request.path))
    base = root if request.yaml or not files else files[0].parent
    for split, key in _SPLIT_KEYS.items():
        patterns = []
        for entry in np.ravel(content.get(key) or []).tolist():
            if path := _found_in(root, base, str(entry).replace("\\", "/")):
                patterns.append(escaped(Path(os.path.relpath(path, root)).as_posix()))
            elif split != "test":  # That is often a separate download.
                if has_split_folders and not request.yaml:
                    return {}
                raise DataError(f"{files[0]} gives {entry!r} for {key}, which is not in {base}. Correct it.")
        if patterns and patterns not in splits.values():
            splits[split] = patterns
    return splits


def _found_in(root: Path, base: Path, entry: str) -> Path | None:
    """Finds a YAML's path inside `root`. It may start with "..", or with another machine's folders."""
    written = Path(os.path.normpath(base / entry))
    if written.exists() and not any(x.is_relative_to(root) for x in (written, written.resolve())):
        return None
    parts = [part for part in PurePosixPath(entry).parts if part not in ("/", "..")]
    return next(filter(Path.exists, (base.joinpath(*parts[n:]) for n in range(len(parts) or 1))), None)


def read_box_files(paths: Sequence[str | Missing], request: Request) -> tuple[BoxCoding, list[Annotation]]:
    """Reads each image's XML or text file. Pass the files of every split, so that the classes agree."""
    is_voc = any(isinstance(path, str) and path.lower().endswith(".xml") for path in paths)
    content = {} if is_voc else yolo_description(request)[1]
    annotations = []
    for path in paths:
        if isinstance(path, Missing):  # In YOLO's format alone, this means that there are no objects.
            is_fault = is_voc or "could be" in path.reason
            annotations.append(Annotation({}, fault=path.reason if is_fault else ""))
            continue
        try:
            text = read_text(path, request.encoding or "utf-8")
            annotations.append(_parse_voc(text, path) if is_voc else _parse_yolo(text, path, content))
        except (DataError, ValueError, ElementTree.ParseError) as error:
            is_named = str(error).startswith(path)
            annotations.append(Annotation({}, fault=str(error) if is_named else f"{path}: {error}"))
    labels = (label for each in annotations for label in each.values.get(BOX_LABELS, ()))
    if is_voc:
        classes = box_classes(labels, declared=None, given=request.class_names, are_names=True)
        coding = BoxCoding(request.box_format or "voc", *classes, {"box_difficult": np.dtype(bool)})
        return coding._replace(size_rule="stale" if request.box_format else "unscaled"), annotations
    if absent := sum(isinstance(path, Missing) for path in paths):
        _log.info("%d of %d images have no file of boxes, and so no objects.", absent, len(paths))
    return _yolo_coding(content, list(labels), request), annotations


def _parse_voc(text: str, path: str) -> Annotation:
    root = ElementTree.fromstring(text.strip())
    if root.tag != "annotation":
        raise ValueError(f"it starts with <{root.tag}>, but Pascal VOC's files start with <annotation>")

    def number(element: ElementTree.Element, tag: str) -> Any:
        return number_or_cell(element.findtext(tag, "").strip())

    objects = root.findall("object")  # The parts of a person are not among these.
    values = {
        BOXES: [[number(each, f"bndbox/{corner}") for corner in _CORNERS] for each in objects],
        BOX_LABELS: [each.findtext("name", "").strip() for each in objects],
        "box_difficult": [number(each, "difficult") == 1 for each in objects],
    }
    size = number(root, "size/height"), number(root, "size/width")
    return Annotation(values, f"{path}, object", range(1, len(objects) + 1), size)


def _parse_yolo(text: str, path: str, content: Mapping[str, Any]) -> Annotation:
    num_points, per_point = content.get("kpt_shape") or (0, 0)
    length = 5 + num_points * per_point
    rows: dict[tuple[Any, ...], int] = {}  # A row that is repeated counts once.
    for number, line in enumerate(text.splitlines(), 1):
        if cells := tuple(map(parse_number, line.split())):
            is_polygon = bool(content) and not num_points and len(cells) > 6 and len(cells) % 2 == 1
            if None in cells or not (is_polygon or len(cells) == length):
                raise ValueError(
                    f"{path}, line {number}: it has {line.strip()!r:.80}, but needs {length} numbers. "
                    "A row is a class and a box, with no score. Polygons need a YAML file with names, and "
                    "poses need its kpt_shape too"
                )
            rows.setdefault(cells, number)
    values = {BOXES: [_yolo_box(row[1:5] if num_points else row[1:]) for row in rows]}
    values |= {BOX_LABELS: [row[0] for row in rows], KEYPOINTS: [row[5:] for row in rows]}
    return Annotation(values, f"{path}, line", list(rows.values()))


def _yolo_box(numbers: Sequence[float]) -> Sequence[float]:
    """Returns a box as it is, and a polygon as the centre and the size of its bounds."""
    if len(numbers) == 4:
        return numbers
    points = np.reshape(numbers, (-1, 2))
    return [*(points.min(axis=0) + points.max(axis=0)) / 2, *np.ptp(points, axis=0)]


def _yolo_coding(content: Mapping[str, Any], labels: Sequence[Any], request: Request) -> BoxCoding:
    names = content.get("names") or request.class_names
    if isinstance(names, dict):
        by_number = {int(number): name for number, name in names.items()}
        names = [by_number.get(number, number) for number in range(max(by_number, default=0) + 1)]
    declared = [str(name).strip() for name in names or ()]
    classes, names = box_classes(labels, declared=declared, given=request.class_names)
    others, points = {}, None
    if shape := content.get("kpt_shape"):
        others[KEYPOINTS] = np.dtype((np.float32, (shape[0], 3)))
        # A flip swaps keypoints by name, so names are made up that pair the points as flip_idx does.
        partners = enumerate(content.get("flip_idx") or ())
        points = [
            f"point_{n}_middle" if n == m else f"{'left' if n < m else 'right'}_{min(n, m)}"
            for n, m in partners
        ]
    box_format = request.box_format or "rel_cxcywh"
    return BoxCoding(box_format, classes, names, others, request.keypoint_names or points, is_upright=True)

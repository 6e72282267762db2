"""Data sets in COCO's JSON format load from their folder, or from one JSON file.

```
coco/annotations/captions_train2017.json     coco/train2017/*.jpg
coco/annotations/captions_val2017.json       coco/val2017/*.jpg       coco/test2017/*.jpg
```

Both `ip.load("coco", "validation")` and `ip.load("coco/annotations/captions_val2017.json")` give one example
for each entry of `images`, in the order of their ids. The JSON files can have any names, and can have up to 1
GiB each. The images are found as they are for a table, so `images/val2017/` works too.

| Field | Holds |
|---|---|
| `image` | The image |
| `image_id` | COCO's id of the image |
| `caption` | A tuple of its captions, in the file's order and exactly as written. It can be empty |
| `boxes`, `box_labels`, `box_crowd`, `box_area` | Its objects, from a file such as `instances_val2017.json` |
| `keypoints` | Their keypoints, from a file such as `person_keypoints_val2017.json` |

**Objects.** The classes are numbered in the order of their category ids, which `info.category_ids` keeps. In
a folder, the captions, instances and keypoints of one split are combined, and keypoints are joined to
instances by annotation id. `box_format=""` reads only the captions. Masks are not read: the log names any
`stuff_*.json` and `panoptic_*.json` files, and loading one by its path is an error.

**Splits.**

- Each file's split comes from its name, or else from its folder's name. If both 2014 and 2017 are present,
  the splits are called `train2014`, `train2017` and so on.
- If there is only one split, it can be loaded as `train` too. Asking for it under both names at once is an
  error.
- A split folder that no file describes, such as `test2017/`, becomes a split with only images. It also has
  `image_id` if `image_info_test2017.json` is present.

**Missing and inconsistent data.**

- A file none of whose images are present gives no split, and a warning is logged.
- If only some images are missing, those are bad rows. So is an image with boxes whose declared size is not
  its actual size.
- Annotations for an id that is not in `images` are an error, unless you pass `skip_bad_files=True`.

Every load of a folder parses all its caption files, and the `images` of its other files. If you load one JSON
file by its path, only that file is parsed.
"""

import collections
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.formats.coco_file import IMAGE_ID, CocoFile, as_id, ends_of, read_boxes
from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.leftovers import leftovers, refusal
from input_pipeline.formats.listing import (
    Listing,
    composed,
    files_under,
    folder_of,
    name_of,
    stem_of,
)
from input_pipeline.formats.split_names import (
    named_splits,
    spelt,
    split_in,
    split_names_among,
    standard_split,
)
from input_pipeline.formats.tables.file_tables import FileFinder, rows_by_split_folder
from input_pipeline.formats.tables.table import Missing, PathTable, array_of, arrow
from input_pipeline.formats.tables.tables import Tables
from input_pipeline.schema import CAPTION, DataError

_FORM = "COCO's files"
# The publisher names each file for its kind and its folder of images, as in captions_val2017.json.
_PUBLISHED_NAME = re.compile(r"(captions|image_info|instances|person_keypoints|stuff|panoptic)_(.+)")
_UNREAD_KINDS = ("image_info", "stuff", "panoptic")
_MAX_FILES_SNIFFED = 200

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | None:
    """Recognises a JSON file that is named by its path, or a folder of images that has COCO's files."""
    listing = request.listing
    if request.templates:
        return None
    paths = _annotation_files(listing, request) if listing else request.files((".json",))
    if not paths:
        return None
    if request.splits:
        raise ValueError(f"The splits of {request.name} are those of its JSON files. Leave out splits.")
    groups = collections.defaultdict[str, list[CocoFile]](list)
    for path in paths:
        file = CocoFile(path, _split_name(path, listing), request)
        if path.name.startswith(("stuff_", "panoptic_")):
            raise file.error(
                "holds masks, which are not read. Load a file of captions, instances or keypoints."
            )
        if not (file.keys or request.box_format == ""):
            raise file.error('has no captions and no boxes. For only its images, pass box_format="".')
        groups[file.name].append(file)
    splits = list(map(_Split.of, groups.values()))
    tables = _tables_by_name(splits, request)
    if listing:
        claimed = {path.relative_to(listing.root).as_posix() for path in paths}
        _add_splits_without_annotations(tables, claimed, listing, request)
        _check_accounted_for(tables, claimed, listing)
    return Coco(tables, request, is_whole=len(tables) >= len(splits))


class _Split(NamedTuple):
    """The files that have one split's captions, boxes and keypoints. `main` gives its images."""

    main: CocoFile
    captions: CocoFile | None = None
    boxes: CocoFile | None = None
    poses: CocoFile | None = None

    @classmethod
    def of(cls, files: Sequence[CocoFile]) -> "_Split":
        captions, boxes, poses = (
            [x for x in files if key in x.keys] for key in ("caption", "bbox", "keypoints")
        )
        boxes = [file for file in boxes if file not in poses] or boxes
        if repeated := [own[1] for own in (captions, boxes, poses) if len(own) > 1]:
            raise repeated[0].error(f"gives the split {files[0].name!r}, as another file does.")
        return cls((boxes or files)[0], *(next(iter(own), None) for own in (captions, boxes, poses)))

    def table(
        self,
        paths: Sequence[str | Missing],
        rows: Sequence[int],
        splits: Sequence["_Split"],
        request: Request,
    ) -> PathTable:
        """Returns some of its images as a table, given the path of every image."""
        main, every_key = self.main, list(self.main.images)
        keys = [every_key[row] for row in rows]
        values = {IMAGE_ID: array_of([as_id(main.images[key]["id"]) for key in keys])}
        if self.captions:
            captions = self.captions.captions()
            values[CAPTION] = array_of([captions.get(key, []) for key in keys])
        files: dict[str, Sequence[str | Missing]] = {"image": [paths[row] for row in rows]}
        sources = list(dict.fromkeys(file.path for file in self if file))
        table = PathTable(
            arrow().table(values), files, sources, lambda row: f"{main.path}, image {keys[row]}"
        )
        table.label = []

        def boxes() -> Any:
            coding, found = read_boxes(main, self.poses, [x.boxes for x in splits if x.boxes], request)
            return coding, [found[row] for row in rows]

        if self.boxes and request.box_format != "":
            table.boxes = boxes
        return table


class Coco(Tables):
    """A data set in COCO's format.

    Args:
        tables: The tables, by names such as "val2017".
        request: `load`'s arguments.
        is_whole: Whether every file's images are there. Only then is a lone split loaded as "train" too.
    """

    def __init__(self, tables: Mapping[str, PathTable], request: Request, *, is_whole: bool) -> None:
        names = named_splits(tables)
        aliases = {spelt(name): split for split, name in names.items()}
        if len(names) == 1 and is_whole:
            aliases = dict.fromkeys([*aliases, *names], "train")
            others = {standard_split(name) for name in request.expected_splits} - {"train"}
            if "train" in request.expected_splits and not others.isdisjoint(map(standard_split, aliases)):
                raise DataError(
                    f"{request.name} has only {next(iter(tables))}, which would be both 'train' and "
                    f"{min(others)!r}. Add the other split's images and annotations, or slice this one, "
                    "as in 'train[:90%]' and 'train[90%:]'."
                )
            names = {"train": next(iter(tables))}
        super().__init__(_FORM, {split: tables[name] for split, name in names.items()}, request)
        self.aliases = aliases


def _annotation_files(listing: Listing, request: Request) -> list[Path]:
    """Returns the JSON files that seem to be COCO's. If boxes are not wanted, caption files are preferred."""
    files = listing.with_suffix((".json",)) if listing.photos else []
    files = [file for file in files if stem_of(file).casefold() not in listing.stems]
    captions, boxes = [], []
    for file in sorted(files, key=lambda x: not _PUBLISHED_NAME.match(name_of(x)))[:_MAX_FILES_SNIFFED]:
        ends = b"".join(ends_of(listing.root / file)).replace(b"\0", b"")  # UTF-16 has those zeros.
        keys = set(re.findall(rb'"(\w+)"\s*:', ends))
        is_object = ends.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"{")
        if (
            not is_object
            or keys.isdisjoint({b"images", b"annotations"})
            or name_of(file).startswith(_UNREAD_KINDS)
        ):
            continue
        if {b"image_id", b"caption"} <= keys or ("caption" in name_of(file).lower() and b"file_name" in keys):
            captions.append(listing.root / file)
        elif {b"image_id", b"bbox"} <= keys or name_of(file).startswith(("instances_", "person_keypoints_")):
            boxes.append(listing.root / file)
    if request.box_format == "":
        return sorted(captions or boxes)
    return sorted(captions + boxes)


def _split_name(path: Path, listing: Listing | None) -> str:
    """Returns "val2017" for captions_val2017.json, and "valid" for valid/captions.json."""
    published = _PUBLISHED_NAME.fullmatch(path.stem)
    name = published[2] if published else path.stem
    folders = path.parent.relative_to(listing.root).parts if listing else [path.parent.name]
    return next(filter(split_in, [name, *reversed(folders)]), name)


def _tables_by_name(splits: Sequence[_Split], request: Request) -> dict[str, PathTable]:
    """Finds each split's images. A split is left out if none is present, as each is a separate download."""
    tables: dict[str, PathTable] = {}
    absent = []
    for split in splits:
        file = split.main
        paths = _find_images(file, [each.main for each in splits], request.listing)
        if not _has_any(paths):
            absent.append(file)
            continue
        by_folder = {} if split_in(file.name) else rows_by_split_folder(paths)
        for name, rows in (by_folder or {file.name: list(range(len(paths)))}).items():
            if name in tables:
                raise file.error(f"gives the split {name!r}, as another file does.")
            tables[name] = split.table(paths, rows, splits, request)
    if not tables:
        raise DataError(
            f"None of the images of {absent[0].path} is there, such as {absent[0].file_names[0]!r}. Put them "
            f"in {absent[0].path.parent.parent / absent[0].name}, or in a folder beside that file."
        )
    for file in absent:
        _log.warning("There is no split for %s, because none of its images is there.", file.path)
    return tables


def _find_images(file: CocoFile, files: Sequence[CocoFile], listing: Listing | None) -> list[str | Missing]:
    """Returns the path of each of a file's images, which is never in the folder of another of the `files`."""

    def search(near: Path, photos: Sequence[str] | None) -> list[str | Missing]:
        return FileFinder(near, photos).find_images(file.file_names, split_in(file.name), "file_name")

    if not listing:
        published = file.path.parent.parent / file.name
        return search(file.path, list(files_under(published)) if published.is_dir() else None)
    names = {composed(name_of(name.replace("\\", "/"))).casefold() for name in file.file_names}
    others = {other.name for other in files} - {file.name}
    folders = {folder for folder in listing.folders if name_of(folder[:-1]) not in others}
    named = (photo for photo in listing.photos if composed(name_of(photo)).casefold() in names)
    photos = [listing.path(photo) for photo in named if folder_of(photo) in folders]
    paths = search(file.path, photos)
    # Each of the publisher's archives may have been unpacked into a folder of its own.
    return paths if _has_any(paths) else search(listing.root / file.path.name, photos)


def _has_any(paths: Sequence[str | Missing]) -> bool:
    return any(isinstance(path, str) for path in paths)


def _add_splits_without_annotations(
    tables: dict[str, PathTable], claimed: set[str], listing: Listing, request: Request
) -> None:
    """Adds each folder such as test2017/ that no annotations describe, and claims the files it reads.

    The publisher's image_info file gives the ids of such a folder's images, if it is there.
    """
    described = {folder_of(file) for file in _images_of(tables, listing)}
    image_infos = {
        stem_of(file).removeprefix("image_info_"): file
        for file in listing.with_suffix((".json",))
        if name_of(file).startswith("image_info_")
    }
    for folder in sorted(listing.folders - described):
        name = name_of(folder[:-1])
        if name in tables or not (name in image_infos or split_names_among([name])):
            continue
        paths = {
            name_of(photo): listing.path(photo) for photo in listing.photos if folder_of(photo) == folder
        }
        if name in image_infos:
            file = CocoFile(listing.root / image_infos[name], name, request)
            found = [paths.get(each, Missing(f"there is no file {each!r}")) for each in file.file_names]
            tables[name] = _Split(file).table(found, range(len(found)), (), request)
            claimed.add(image_infos[name])
        else:
            tables[name] = PathTable(arrow().table({}), {"image": list(paths.values())})
            tables[name].label = []


def _images_of(tables: Mapping[str, PathTable], listing: Listing) -> Iterator[str]:
    """Yields the tables' images that were found, as paths relative to the folder."""
    start = len(listing.path(""))
    for table in tables.values():
        yield from (path[start:].replace(os.sep, "/") for path in table.images if isinstance(path, str))


def _check_accounted_for(tables: Mapping[str, PathTable], claimed: set[str], listing: Listing) -> None:
    """Raises an AmbiguityError if files are left over, other than the publisher's other annotations."""
    others = (file for file in listing.with_suffix((".json",)) if file not in claimed)
    unread = [
        file for file in others if (name := _PUBLISHED_NAME.match(name_of(file))) and name[1] != "captions"
    ]
    if unread:
        _log.info("These of COCO's files are not read: %s.", ", ".join(unread))
    claimed = {*claimed, *unread, *_images_of(tables, listing)}
    if left := leftovers(listing, claimed):
        raise refusal(listing, left, claimed, _FORM)

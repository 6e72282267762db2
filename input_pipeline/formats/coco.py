"""Reads COCO's JSON files, with the folders of images that they describe.

Every such file lists `images`, and has `annotations` that each belong to one of them. `CocoFile` reads what
all kinds share, and `_ANNOTATION_COLUMNS` says which kinds become columns. So far those are the captions.
"""

import collections
import contextlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.leftovers import leftovers, refusal
from input_pipeline.formats.listing import (
    Listing,
    composed,
    files_under,
    folder_of,
    name_of,
    read_text,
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
from input_pipeline.formats.templates import escaped
from input_pipeline.schema import CAPTION, AmbiguityError, DataError

IMAGE_ID = "image_id"

Record = Mapping[str, Any]  # An entry of "images" or of "annotations".

_FORM = "COCO's captions"
# The publisher names each file for its kind and its folder of images, as in captions_val2017.json.
_PUBLISHED_NAME = re.compile(r"(captions|image_info|instances|person_keypoints|stuff|panoptic)_(.+)")
_BYTES_SNIFFED = 1 << 16
_MAX_FILES_SNIFFED = 200

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Dataset | None:
    """Recognises a JSON file that is named by its path, or a folder of photos that has COCO's captions."""
    listing = request.listing
    if request.templates:
        return None
    paths = _caption_files(listing) if listing else request.files((".json",))
    if not paths:
        return None
    if request.splits:
        raise ValueError(f"The splits of {request.name} are those of its JSON files. Leave out splits.")
    files = [CocoFile(path, request) for path in paths]
    if lacking := [file for file in files if CAPTION not in file.columns]:
        raise _unusable(
            lacking[0].path,
            request,
            "has no captions, and COCO's boxes, masks and keypoints are not read. Load a file such as "
            "captions_val2017.json, or load the folder of images by its own path.",
        )
    tables = _tables_by_name(files, request)
    if listing:
        claimed = {file.path.relative_to(listing.root).as_posix() for file in files}
        _add_splits_without_captions(tables, claimed, listing, request)
        _check_accounted_for(tables, claimed, listing)
    return Coco(tables, request, is_whole=len(tables) >= len(files))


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
                    f"{min(others)!r}. Add the other split's images and captions, or slice this one, as in "
                    "'train[:90%]' and 'train[90%:]'."
                )
            names = {"train": next(iter(tables))}
        super().__init__(_FORM, {split: tables[name] for split, name in names.items()}, request)
        self.aliases = aliases


class CocoFile:
    """One of COCO's JSON files.

    Args:
        path: The file, which is read at once.
        request: `load`'s arguments.

    Attributes:
        name: What its split is called, such as "val2017".
        file_names: Each image's file, in the order of their ids.
        columns: Each image's id, and what its annotations give.

    Raises:
        DataError: If the file is not in COCO's format.
    """

    def __init__(self, path: Path, request: Request) -> None:
        self.path, self._request = path, request
        self.name = _split_name(path, request.listing)
        content = self._parse()
        images = self._images_by_id(content["images"])
        self.file_names: list[str] = [image["file_name"] for image in images.values()]
        self.columns: dict[str, list[Any]] = {IMAGE_ID: [_as_id(image["id"]) for image in images.values()]}
        annotations = content.get("annotations") or []
        groups = self._by_image(annotations, images)
        for key, (name, convert) in _ANNOTATION_COLUMNS.items():
            if any(key in annotation for annotation in annotations):
                try:
                    self.columns[name] = list(map(convert, groups))
                except ValueError as error:
                    raise self._error(str(error)) from None

    def table(self, files: Sequence[str | Missing], rows: Sequence[int]) -> PathTable:
        """Returns some of its images as a table, given the path of every image."""
        values = {name: array_of([column[row] for row in rows]) for name, column in self.columns.items()}
        ids = [self.columns[IMAGE_ID][row] for row in rows]
        paths: dict[str, Sequence[str | Missing]] = {"image": [files[row] for row in rows]}
        table = PathTable(
            arrow().table(values), paths, [self.path], lambda row: f"{self.path}, image {ids[row]}"
        )
        table.label = []
        return table

    def _parse(self) -> Record:
        try:
            content = json.loads(read_text(self.path, self._request.encoding or _json_encoding(self.path)))
        except (ValueError, RecursionError) as error:
            raise self._error(f"is not JSON ({error}). Fetch or write it again.") from None
        has_lists = (
            isinstance(content, dict)
            and isinstance(content.get("images"), list)
            and isinstance(content.get("annotations") or [], list)
        )
        if not (has_lists and content["images"]):
            raise self._error(
                'is not in COCO\'s format, which is an object with the lists "images" and "annotations". '
                "Write any other table as JSON Lines, with one object on each line, in a .jsonl file."
            )
        return content

    def _images_by_id(self, images: Sequence[Any]) -> dict[str, Record]:
        """Returns the images in the order of their ids. The keys are text, since some files mix 7 and "7"."""
        by_id: dict[str, Record] = {}
        for image in images:
            has_keys = isinstance(image, dict) and isinstance(image.get("file_name"), str)
            if not (has_keys and isinstance(_as_id(image.get("id")), int | str)):
                raise self._error(f'has the image {image!r:.200}. Give each an "id" and a "file_name".')
            first = by_id.setdefault(str(_as_id(image["id"])), image)
            if first["file_name"] != image["file_name"]:
                raise self._error(
                    f"gives the id {image['id']} to both {first['file_name']} and {image['file_name']}. "
                    "Give each image an id of its own."
                )
        # Sorting by length first puts numbers in order.
        return dict(sorted(by_id.items(), key=lambda item: (len(item[0]), item[0])))

    def _by_image(self, annotations: Sequence[Any], images: Mapping[str, Record]) -> list[list[Record]]:
        """Returns each image's annotations, in the file's order."""
        groups = collections.defaultdict[str, list[Record]](list)
        for annotation in annotations:
            if not (isinstance(annotation, dict) and IMAGE_ID in annotation):
                raise self._error(f'has the annotation {annotation!r:.200}. Give each an "{IMAGE_ID}".')
            groups[str(_as_id(annotation[IMAGE_ID]))].append(annotation)
        if unlisted := [key for key in groups if key not in images]:
            cause = (
                f'{self.path} has annotations for {len(unlisted):,} image(s) that its "images" lacks, such '
                f"as the id {unlisted[0]}."
            )
            if not self._request.options.skip_bad_files:
                raise AmbiguityError(cause, ("To go on without them", {"skip_bad_files": True}))
            _log.warning("%s They are left out.", cause)
        return [groups[key] for key in images]

    def _error(self, problem: str) -> DataError:
        return _unusable(self.path, self._request, problem)


def _as_id(value: Any) -> Any:
    """Returns 7 for 7.0, as pandas may write an id, and any other value as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _captions(annotations: Sequence[Record]) -> list[str]:
    """Returns one image's captions, exactly as they are written. Annotations of other kinds have none."""
    for annotation in annotations:
        if not isinstance(annotation.get("caption", ""), str):
            raise ValueError(f'has the annotation {annotation!r:.200}. Make its "caption" one string.')
    return [annotation["caption"] for annotation in annotations if "caption" in annotation]


# For the key that marks a kind of annotation: its column, and a function from one image's annotations to that
# image's value. The function raises a ValueError whose text follows the file's name.
_ANNOTATION_COLUMNS: dict[str, tuple[str, Callable[[Sequence[Record]], Any]]] = {
    "caption": (CAPTION, _captions),
}


def _unusable(path: Path, request: Request, problem: str) -> DataError:
    """Builds the error for a JSON file that cannot be used. One that was found in a folder can be ignored."""
    if not request.listing:
        return DataError(f"{path} {problem}")
    ignore = [escaped(path.relative_to(request.listing.root).as_posix())]
    return AmbiguityError(f"{path} {problem}", ("To leave it out", {"ignore": ignore}))


def _ends_of(path: Path) -> tuple[bytes, bytes]:
    """Returns a file's first and last bytes, or no bytes if it cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_file():  # Opening a pipe would block.
            with path.open("rb") as file:
                start = file.read(_BYTES_SNIFFED)
                file.seek(max(file.seek(0, os.SEEK_END) - _BYTES_SNIFFED, 0))
                return start, file.read()
    return b"", b""


def _json_encoding(path: Path) -> str:
    """Returns the form of Unicode that a JSON file has. That is far quicker than detecting any encoding."""
    return json.detect_encoding(_ends_of(path)[0])


def _caption_files(listing: Listing) -> list[Path]:
    """Returns the JSON files that seem to hold COCO's captions. Files of boxes are too large to parse."""
    files = listing.with_suffix((".json",)) if listing.photos else []
    files = [file for file in files if stem_of(file).casefold() not in listing.stems]
    found = []
    for file in sorted(files, key=lambda file: "caption" not in file.lower())[:_MAX_FILES_SNIFFED]:
        ends = b"".join(_ends_of(listing.root / file)).replace(b"\0", b"")  # UTF-16 has those zeros.
        keys = set(re.findall(rb'"(\w+)"\s*:', ends))
        is_object = ends.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"{")
        has_captions = {b"image_id", b"caption"} <= keys and not keys.isdisjoint({b"images", b"annotations"})
        is_named_so = "caption" in name_of(file).lower() and {b"images", b"file_name"} <= keys
        if is_object and (has_captions or is_named_so):
            found.append(listing.root / file)
    return sorted(found)


def _split_name(path: Path, listing: Listing | None) -> str:
    """Returns "val2017" for captions_val2017.json, and "valid" for valid/captions.json."""
    published = _PUBLISHED_NAME.fullmatch(path.stem)
    name = published[2] if published else path.stem
    folders = path.parent.relative_to(listing.root).parts if listing else [path.parent.name]
    return next(filter(split_in, [name, *reversed(folders)]), name)


def _tables_by_name(files: Sequence[CocoFile], request: Request) -> dict[str, PathTable]:
    """Finds each file's images. A file is left out if it has none there, as they are a separate download."""
    tables: dict[str, PathTable] = {}
    absent = []
    for file in files:
        paths = _find_images(file, files, request.listing)
        if not _has_any(paths):
            absent.append(file)
            continue
        by_folder = {} if split_in(file.name) else rows_by_split_folder(paths)
        for name, rows in (by_folder or {file.name: list(range(len(paths)))}).items():
            if name in tables:
                raise _unusable(file.path, request, f"gives the split {name!r}, as another file does.")
            tables[name] = file.table(paths, rows)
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


def _add_splits_without_captions(
    tables: dict[str, PathTable], claimed: set[str], listing: Listing, request: Request
) -> None:
    """Adds each folder such as test2017/ that no file of captions describes, and claims the files it reads.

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
            file = CocoFile(listing.root / image_infos[name], request)
            found = [paths.get(each, Missing(f"there is no file {each!r}")) for each in file.file_names]
            tables[name] = file.table(found, range(len(found)))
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
        _log.info(
            "COCO's boxes, masks and keypoints are not read, so these are unused: %s.", ", ".join(unread)
        )
    claimed = {*claimed, *unread, *_images_of(tables, listing)}
    if left := leftovers(listing, claimed):
        raise refusal(listing, left, claimed, _FORM)

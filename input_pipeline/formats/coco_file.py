"""Reads one of COCO's JSON files: its images, and their captions, boxes and keypoints."""

import collections
import contextlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.formats.dataset import Request
from input_pipeline.formats.listing import read_text
from input_pipeline.formats.templates import escaped
from input_pipeline.schema import BOX_LABELS, BOXES, KEYPOINTS, AmbiguityError, DataError
from input_pipeline.sources.boxes import Annotation, BoxCoding

IMAGE_ID = "image_id"

Record = Mapping[str, Any]  # An entry of "images", "annotations" or "categories".

_BYTES_SNIFFED = 1 << 16
_LEAST_CHARACTERS_TO_SKIM = 1 << 24  # Opening a larger file parses only its images and categories.

_log = logging.getLogger(__name__)


class CocoFile:
    """One of COCO's JSON files. The annotations of a large one are parsed only when they are needed.

    Args:
        path: The file.
        name: What its split is called, such as "val2017".
        request: `load`'s arguments.

    Attributes:
        images: Its images by their ids as text, since some files mix 7 and "7", in the order of those ids.
        categories: Its categories.
        keys: Which of "caption", "bbox" and "keypoints" occur in it.

    Raises:
        DataError: If the file is not in COCO's format.
    """

    def __init__(self, path: Path, name: str, request: Request) -> None:
        self.path, self.name, self._request = path, name, request
        text = self._text()
        self.keys = {key for key in ("caption", "bbox", "keypoints") if re.search(rf'"{key}"\s*:', text)}
        self.keys |= {"keypoints"} if path.name.startswith("person_keypoints_") else set()
        skimmed = _skim(text) if len(text) > _LEAST_CHARACTERS_TO_SKIM else None
        content = skimmed or self._parse(text)
        self.images, self.categories = self._images_by_id(content["images"]), content.get("categories") or []

    @property
    def file_names(self) -> list[str]:
        return [image["file_name"] for image in self.images.values()]

    def captions(self) -> dict[str, list[str]]:
        """Returns each image's captions, exactly as they are written."""
        captions = {}
        for key, annotations in self.annotations().items():
            captions[key] = [each["caption"] for each in annotations if "caption" in each]
            if bad := [each for each in annotations if not isinstance(each.get("caption", ""), str)]:
                raise self.error(f'has the annotation {bad[0]!r:.200}. Make its "caption" one string.')
        return captions

    def annotations(self) -> dict[str, list[Record]]:
        """Parses the file, and returns each image's annotations in the file's order."""
        groups = collections.defaultdict[str, list[Record]](list)
        for annotation in self._parse(self._text()).get("annotations") or []:
            if not (isinstance(annotation, dict) and IMAGE_ID in annotation):
                raise self.error(f'has the annotation {annotation!r:.200}. Give each an "{IMAGE_ID}".')
            groups[str(as_id(annotation[IMAGE_ID]))].append(annotation)
        if unlisted := [key for key in groups if key not in self.images]:
            cause = (
                f'{self.path} has annotations for {len(unlisted):,} image(s) that its "images" lacks, such '
                f"as the id {unlisted[0]}."
            )
            if not self._request.options.skip_bad_files:
                raise AmbiguityError(cause, ("To go on without them", {"skip_bad_files": True}))
            _log.warning("%s They are left out.", cause)
        return {key: groups[key] for key in self.images}

    def error(self, problem: str) -> DataError:
        """Builds the error for this file. One that was found in a folder can be ignored."""
        if not (listing := self._request.listing):
            return DataError(f"{self.path} {problem}")
        ignore = [escaped(self.path.relative_to(listing.root).as_posix())]
        return AmbiguityError(f"{self.path} {problem}", ("To leave it out", {"ignore": ignore}))

    def _text(self) -> str:
        # Telling JSON's forms of Unicode apart is far quicker than detecting any encoding.
        return read_text(self.path, self._request.encoding or json.detect_encoding(ends_of(self.path)[0]))

    def _parse(self, text: str) -> Record:
        try:
            content = json.loads(text, object_hook=_without_polygons)
        except (ValueError, RecursionError) as error:
            raise self.error(f"is not JSON ({error}). Fetch or write it again.") from None
        has_lists = isinstance(content, dict) and all(
            isinstance(content.get(key) or [], list) for key in ("images", "annotations", "categories")
        )
        if not (has_lists and content.get("images")):
            raise self.error(
                'is not in COCO\'s format, which is an object with the lists "images" and "annotations". '
                "Write any other table as JSON Lines, with one object on each line, in a .jsonl file."
            )
        return content

    def _images_by_id(self, images: Sequence[Any]) -> dict[str, Record]:
        by_id: dict[str, Record] = {}
        for image in images:
            has_keys = isinstance(image, dict) and isinstance(image.get("file_name"), str)
            if not (has_keys and isinstance(as_id(image.get("id")), int | str)):
                raise self.error(f'has the image {image!r:.200}. Give each an "id" and a "file_name".')
            first = by_id.setdefault(str(as_id(image["id"])), image)
            if first["file_name"] != image["file_name"]:
                raise self.error(
                    f"gives the id {image['id']} to both {first['file_name']} and {image['file_name']}. "
                    "Give each image an id of its own."
                )
        # Sorting by length first puts numbers in order.
        return dict(sorted(by_id.items(), key=lambda item: (len(item[0]), item[0])))


def as_id(value: Any) -> Any:
    """Returns 7 for 7.0, as pandas may write an id, and any other value as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _without_polygons(record: dict[str, Any]) -> dict[str, Any]:
    """Drops an annotation's polygons as soon as they are parsed, because they would take gigabytes."""
    record.pop("segmentation", None)
    return record


def _skim(text: str) -> Record | None:
    """Parses only the images and the categories, or returns None if they cannot be located for certain."""
    starts = {key: list(re.finditer(rf'"{key}"\s*:\s*(?=\[)', text)) for key in ("images", "categories")}
    with contextlib.suppress(ValueError, RecursionError):
        if len(starts["images"]) == 1 and len(starts["categories"]) <= 1:
            return {key: json.JSONDecoder().raw_decode(text, x[0].end())[0] for key, x in starts.items() if x}
    return None


def ends_of(path: Path) -> tuple[bytes, bytes]:
    """Returns a file's first and last bytes, or no bytes if it cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_file():  # Opening a pipe would block.
            with path.open("rb") as file:
                start = file.read(_BYTES_SNIFFED)
                file.seek(max(file.seek(0, os.SEEK_END) - _BYTES_SNIFFED, 0))
                return start, file.read()
    return b"", b""


def read_boxes(
    file: CocoFile, poses: CocoFile | None, files: Sequence[CocoFile], request: Request
) -> tuple[BoxCoding, list[Annotation]]:
    """Returns the annotation of each of a file's images.

    Args:
        file: The file of boxes.
        poses: The file that has their keypoints under the same annotation ids, which may be `file` itself.
        files: Every split's file of boxes. The classes are those of them all, in the order of their ids.
        request: `load`'s arguments.
    """
    names = _category_names(files)
    ids = sorted(names, key=lambda key: (len(key), key))
    class_names = list(request.class_names or map(names.__getitem__, ids))
    numbers = dict(zip(ids, range(len(ids)), strict=True))
    if request.class_names:
        numbers = {key: class_names.index(name) for key, name in names.items() if name in class_names}
    by_number = {number: int(key) if key.isdecimal() else key for key, number in numbers.items()}
    groups = file.annotations()
    skeletons = {tuple(each.get("keypoints") or ()) for each in poses.categories} - {()} if poses else set()
    points, others = dict[Any, Any](), dict[str, np.dtype](box_crowd=np.dtype(bool))
    if all("area" in each for own in groups.values() for each in own):
        others["box_area"] = np.dtype(np.float32)
    if poses and len(skeletons) == 1:
        others[KEYPOINTS] = np.dtype((np.float32, (len(min(skeletons)), 3)))
        if poses is not file:
            points = {
                (k, x.get("id")): x.get("keypoints") for k, own in poses.annotations().items() for x in own
            }
            if not points.keys() <= {(key, each.get("id")) for key, own in groups.items() for each in own}:
                raise poses.error(
                    f"has annotations that {file.path.name} lacks. Load one of them by its path."
                )
    elif skeletons:
        _log.info("The keypoints of %s are not read, because its categories have different ones.", file.path)
    annotations, no_points = [], np.zeros(3 * len(min(skeletons, default=()))).tolist()
    for key, image in file.images.items():
        own = [each for each in groups[key] if "bbox" in each or "caption" not in each]
        values = {
            BOXES: [each.get("bbox") for each in own],
            BOX_LABELS: [str(as_id(each.get("category_id"))) for each in own],
            "box_crowd": [each.get("iscrowd") or 0 for each in own],
            "box_area": [each.get("area") for each in own],
            KEYPOINTS: [x.get("keypoints") or points.get((key, x.get("id"))) or no_points for x in own],
        }
        size = image.get("height"), image.get("width")
        has_size = all(isinstance(side, int | float) and side > 0 for side in size)
        numbered = [each.get("id", number) for number, each in enumerate(own)]
        annotations.append(Annotation(values, "annotation", numbered, size if has_size else None))  # type: ignore[arg-type]
    category_ids = [by_number.get(number, -1) for number in range(len(class_names))]
    point_names = request.keypoint_names or (list(map(str, min(skeletons))) if KEYPOINTS in others else None)
    coding = BoxCoding(request.box_format or "xywh", numbers, class_names, others, point_names, category_ids)
    return coding._replace(size_rule="exact"), annotations


def _category_names(files: Sequence[CocoFile]) -> dict[str, str]:
    """Returns each category's name by its id as text."""
    names: dict[str, str] = {}
    for file in files:
        if not (file.categories and all(isinstance(each, dict) and "id" in each for each in file.categories)):
            raise file.error('needs "categories", each with an "id" and a "name".')
        for category in file.categories:
            key, name = str(as_id(category["id"])), str(category.get("name", category["id"]))
            if names.setdefault(key, name) != name:
                raise file.error(
                    f"calls the category {key} {name!r}, but it is {names[key]!r} too. Renumber it."
                )
    return names

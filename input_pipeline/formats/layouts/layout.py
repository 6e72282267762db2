"""The arguments `files`, `splits` and `ignore` describe a folder whose layout is not recognised.

```python
photos = ip.load("photos", files="{label}/*.jpg")
streets = ip.load(
    "streets",
    "test",
    files={"image": "images/{split}/{name}.jpg", "segmentation": "masks/{split}/{name}.png"},
)
names = streets.column("name")
```

**`files`** is a path template for the images, or a dict with a template for each field. The files of
different fields are joined on the placeholders that their templates share. A field can have a list of
templates, and the first that matches a file is used. For example, `files=["{split}/{label}/*", "{split}/*"]`
allows a test split without labels.

What a field holds depends on its files:

- Images in a field called `segmentation`, `mask`, `label` or `labels` become the label map `"segmentation"`.
- Other images, as in a field called `target`, become a paired image. If they look like masks, you must give
  the field a role in `roles`.
- `.json` files that hold objects give a field for each key.
- XML or text files in a field called `boxes` are read as Pascal VOC or YOLO annotations.
- Other files give their text. In a field called `label`, that text is the label.

An image that lacks its mask or paired image is a bad file, unless no image of its split has one.

**`splits`** is a dict with one of these for each split, or a list of them:

- A text file with the path or stem of an image on each line, as in `{"train": "meta/train.txt"}`. If the
  paths give no class and the lines have exactly one more column, that column is the label.
- A pattern that matches images or such text files, as in `{"train": ["day1/**", "day2/**"]}`.
- `"*"`, for every image that is in no other split.

**`ignore`** lists patterns of the files and folders to leave out, as in `["doc/**", "**/*.json"]`.
"""

# A `Layout` describes a folder with path templates and split lists. A `Match` applies one to the files of a
# folder, and gives a table for each split. A split list is a text file that names one image on each line. A
# sidecar is a text or JSON file that belongs to one image.

import collections
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.formats.box_files import read_box_files, yolo_description
from input_pipeline.formats.dataset import Request, Templates
from input_pipeline.formats.layouts.pairs import is_label_map_of
from input_pipeline.formats.listing import (
    Listing,
    composed,
    has_image_suffix,
    in_number_order,
    name_of,
    read_text,
    stem_of,
    subfolders,
    suffix_of,
)
from input_pipeline.formats.named.imagenet import wnids_from_names
from input_pipeline.formats.split_names import UNASSIGNED, named_splits, spelt, train_beside
from input_pipeline.formats.tables.labels import folder_classes, is_not_available
from input_pipeline.formats.tables.summary import parse_number
from input_pipeline.formats.tables.table import Array, Missing, PathTable, array_of, arrow
from input_pipeline.formats.templates import BASE, FOLDERS, Template, any_of
from input_pipeline.formats.tfds_files import tfds_order
from input_pipeline.schema import BOXES, NO_LABEL, AmbiguityError, DataError, ImageField, Kind, LabelMapField
from input_pipeline.sources.boxes import Annotation, BoxCoding
from input_pipeline.sources.roles import SEGMENTATION

THE_REST = "*"  # As a split's pattern, this takes the images that are in no other split.

_MASK_FIELDS = (SEGMENTATION, "mask", "label", "labels")
# What messages call a field's file.
_FILE_NOUNS = {BOXES: "file of boxes", **dict.fromkeys(_MASK_FIELDS, "mask")}
# This fraction of the images may lack a file of boxes while as many files lack an image.
_MAX_STRAY_FRACTION = 0.05
_SEPARATOR = re.compile(r"[\s,;]+")

Lines = Iterable[tuple[str, Any]]  # Each item is an image's name, and its label or None.
# The placeholders on which a template joins the images, and its files by their values for those placeholders.
_JoinIndex = tuple[list[str], Mapping[tuple[str, ...], list[str]]]


class Reader(NamedTuple):
    """The templates of some text files of a published layout, and a function that takes their contents."""

    files: Sequence[str]
    read: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Describes how a folder's files make up a data set.

    Attributes:
        name: What messages call it. The name is also part of a store's stamp.
        files: Each field's templates, as in `load`. The first that matches a file is used.
        splits: Each split's lists or patterns, as in `load`, or a reader that gives its `Lines`.
        required: Templates that must each match a file for a folder to be taken for this layout.
        unused: Templates of the files that belong to the layout but are not read.
        labels: A reader that gives the `Lines` that label the images.
        mask_classes: The number of the masks' classes, or a reader that gives their names.
        unlabelled: The splits whose masks are only placeholders.
        is_given: Whether a user wrote it. Its placeholders then become fields, and several images may share
            one paired file.
        prefix: The wrapper folders in which all its paths lie.
    """

    name: str
    files: Templates
    splits: Mapping[str, Sequence[str] | Reader] = dataclasses.field(default_factory=dict)
    required: Sequence[str] = ()
    unused: Sequence[str] = ()
    labels: Reader | None = None
    mask_classes: Reader | int | None = None
    unlabelled: Sequence[str] = ()
    is_given: bool = False
    prefix: str = ""


class Match:
    """The result of applying a layout to a folder. A row is an index into `images`.

    Attributes:
        images: The files that are the examples' main images.
        groups: The match of each image's template, which gives the values of its placeholders.
        partners: For each other field, the file that is paired with each image.
        rows: The rows of each split.
        aliases: The splits, by the names that their folders have.
        claimed: Every file that the layout accounts for.

    Raises:
        DataError: If a split list is missing or damaged, or names images that are absent or ambiguous.
        ValueError: If a field's template cannot be joined to the images.
    """

    def __init__(self, layout: Layout, listing: Listing, request: Request) -> None:
        self.layout, self.listing, self._request = layout, listing, request
        self.claimed: set[str] = set()
        self.aliases: dict[str, str] = {}
        self._text_files: list[str] = []  # The split lists and label files that have been read.
        self._listed_labels: dict[int, Any] = {}
        self._templates = {
            field: [Template(layout.prefix + text) for text in texts] for field, texts in layout.files.items()
        }
        images, indices = self._find_files()
        self.images, self.groups = list(images), list(images.values())
        self.partners = {field: self._join(field, indices[field]) for field in indices}
        splits = request.split_patterns or layout.splits
        self.rows = self._split_by_lists(splits) if splits else self._split_by_placeholder()
        if layout.labels and (lines := self._run_reader(layout.labels)):
            self._listed_labels |= self._resolve_lines(lines, self._text_files[-1])
        classes = layout.mask_classes
        self._mask_classes = self._run_reader(classes) if isinstance(classes, Reader) else classes
        is_yolo = any(text.lower().endswith(".txt") for text in layout.files.get(BOXES, ()))
        self._yolo_files = yolo_description(request)[0] if is_yolo else []
        self._claim_files()

    @property
    def joins(self) -> bool:
        """Whether it found images and, if the layout has masks, a mask for at least one of them."""
        masks = (files for field, files in self.partners.items() if field in _MASK_FIELDS)
        return bool(self.rows) and all(any(isinstance(file, str) for file in files) for files in masks)

    @functools.cached_property
    def _boxes(self) -> tuple[BoxCoding, dict[int, Annotation]]:
        rows = sorted({row for own in self.rows.values() for row in own})
        coding, found = read_box_files(self._full_paths(self.partners[BOXES], rows), self._request)
        return coding, dict(zip(rows, found, strict=True))

    @property
    def is_hashed(self) -> bool:
        """Whether the examples are ordered by a hash of their names. .npy images are ordered by name."""
        return not self.images[0].lower().endswith(".npy")

    @functools.cached_property
    def labels(self) -> list[Any]:
        """Each image's label, or None. It comes from the path, or else a list, or else ImageNet's names."""
        labels: list[Any] = self._placeholder_values("label")
        for row, label in self._listed_labels.items():
            if labels[row] is None:
                labels[row] = label
        if not self.layout.is_given:
            known = set(labels) if self.layout.labels is None else set()
            for rows in self.rows.values():
                if labels[rows[0]] is None:
                    wnids = wnids_from_names((name_of(self.images[row]) for row in rows), known)
                    for row, wnid in zip(rows, wnids, strict=False):
                        labels[row] = wnid
        return labels

    @functools.cached_property
    def classes(self) -> list[str] | None:
        """The class names in label order, or None if the labels are not names. They are the train split's."""
        in_train = [self.labels[row] for row in self.rows.get("train", ())]
        names = [label for label in (in_train if any(in_train) else self.labels) if label is not None]
        if not names or not isinstance(names[0], str):
            return None
        listed = set(self._listed_labels.values())
        if any(isinstance(parse_number(label), float) or is_not_available(label) for label in listed):
            return None
        if given := self._request.class_names:
            return list(map(composed, given))
        # A held-out folder that is loaded by its own path numbers its classes as the train folder does.
        if train_folders := train_beside(self.listing.root):
            train_classes = {composed(name) for name in subfolders(train_folders[0])}
            if train_classes.issuperset(names):
                return folder_classes(train_classes)
        return folder_classes(set(names))

    def unknown_classes(self, split: str) -> dict[str, str]:
        """Returns each of a split's classes that is not among `classes`, with one of its files."""
        if self.classes is None:
            return {}
        known = {*self.classes, None}
        return {
            self.labels[row]: self.images[row] for row in self.rows[split] if self.labels[row] not in known
        }

    def stray_box_files(self) -> list[str]:
        """Returns the files of boxes that join no image, if they seem meant for the images that have none.

        Published data sets have a few of both, which are not related.
        """
        files = self.partners[BOXES]
        lacking = [stem_of(x) for x, own in zip(self.images, files, strict=True) if isinstance(own, Missing)]
        unjoined = {*self._files_matching(self.layout.files[BOXES], self.listing.others)} - {*files}
        unjoined -= {*self._text_files, *(os.path.relpath(x, self.listing.root) for x in self._yolo_files)}
        strays = sorted(file for file in unjoined if lacking and self.listing.start_of(file, 64).strip())
        if min(len(strays), len(lacking)) > _MAX_STRAY_FRACTION * len(files) + 1:
            return strays
        stems = {stem.casefold() for stem in lacking}
        return [x for x in strays if {stem_of(x).casefold(), stem_of(stem_of(x)).casefold()} & stems]

    def table(self, split: str) -> PathTable:
        """Returns a split's examples as a table."""
        rows = self._ordered_rows(split)
        columns = self._value_columns(rows)
        class_names: dict[str, Sequence[str]] = {}
        if "label" in columns and self.classes:
            class_names["label"] = self.classes
        paths: dict[str, Sequence[str | Missing]] = {"image": self._full_paths(self.images, rows)}
        kinds: dict[str, Kind] = {}
        sidecars = {}
        for field, files in self.partners.items():
            first = next((row for row in rows if isinstance(files[row], str)), None)
            if first is None or split in self.layout.unlabelled or field == BOXES:
                continue
            if not has_image_suffix(files[first]) and suffix_of(files[first]):
                sidecars[field] = self._full_paths(files, rows)
                continue
            name, kind = self._name_and_kind(field, files[first], self.images[first])
            kinds[name] = kind
            paths[name] = self._full_paths(files, rows)
            if isinstance(self._mask_classes, Sequence):
                class_names[name] = self._mask_classes
        sources = list(map(self.listing.path, self._text_files))
        sources += [path for files in sidecars.values() for path in files if isinstance(path, str)]
        table = PathTable(arrow().table(columns), paths, sources, version=class_names)
        table.read_sidecars = functools.partial(_read_sidecars, sidecars, self._request.encoding)
        table.label = ["label"] if "label" in columns or "label" in sidecars else []
        table.class_names, table.kinds = class_names, kinds
        table.num_mask_classes = self._mask_classes if isinstance(self._mask_classes, int) else 0
        own_boxes = self._full_paths(self.partners[BOXES], rows) if BOXES in self.partners else []
        box_files = [path for path in own_boxes if isinstance(path, str)]
        if box_files and self._request.box_format != "":
            table.boxes = lambda: (self._boxes[0], [self._boxes[1][row] for row in rows])
            table.sources = [*sources, *box_files, *self._yolo_files]
        return table

    def _find_files(self) -> tuple[dict[str, re.Match[str]], dict[str, list[_JoinIndex]]]:
        """Returns the images with their matches, and for each other field an index of its files."""
        image_templates = self._templates["image"]
        images: dict[str, re.Match[str]] = {}
        specificity: dict[re.Pattern[str], int] = {}
        for template in reversed(image_templates):  # An earlier template overrides a later one.
            matches = dict(self._matches(template))
            images.update(matches)
            if matches:
                specificity[next(iter(matches.values())).re] = template.literal_length
        image_placeholders = {name for template in image_templates for name in template.names}
        image_bases = {template.base for template in image_templates}
        indices = collections.defaultdict[str, list[_JoinIndex]](list)
        for field, templates in self._templates.items():
            if field == "image":
                continue
            for template in templates:
                names = [name for name in template.names if name in image_placeholders]
                if not set(names) - {FOLDERS}:
                    raise ValueError(
                        f"The template {template.text!r} shares no placeholder with the images' template, so "
                        "its files cannot be joined to them. Write {name} in both."
                    )
                if not self.layout.is_given and template.base in image_bases:
                    names.append(BASE)  # A file among the images belongs to an image in its own folder.
                files_by_key = collections.defaultdict(list)
                for file, match in self._matches(template):
                    # A file that matches two fields' templates belongs to the more specific one.
                    if file not in images or specificity[images[file].re] < template.literal_length:
                        images.pop(file, None)
                        files_by_key[_join_key(match, names)].append(file)
                indices[field].append((names, files_by_key))
        return images, indices

    def _matches(self, template: Template) -> Iterator[tuple[str, re.Match[str]]]:
        """Yields each file that a template matches. A template that ends in a wildcard takes only images."""
        files = (
            self.listing.images if template.takes_any_suffix else [*self.listing.photos, *self.listing.others]
        )
        return ((file, match) for file in files if (match := template.match(composed(file))))

    def _files_matching(self, templates: Iterable[str], files: Iterable[str]) -> list[str]:
        return list(filter(any_of(self.layout.prefix + text for text in templates), files))

    def _join(self, field: str, indices: Sequence[_JoinIndex]) -> list[Any]:
        """Returns each image's file for a field, or a `Missing`. The first template that has one is used."""
        absent = Missing(f"it has no {_FILE_NOUNS.get(field, field)} of its own")

        def paired_file(match: re.Match[str]) -> str | Missing:
            for names, files_by_key in indices:
                files = files_by_key.get(_join_key(match, names), [])
                if len(files) > 1:
                    self.claimed.update(files)
                    return Missing(f"its {field} could be {' or '.join(files[:3])}")
                if files:
                    return files[0]
            return absent

        files = list(map(paired_file, self.groups))
        if self.layout.is_given:
            return files
        # An image must not get the mask of another image that has the same name.
        shared = {
            file for file, count in collections.Counter(files).items() if count > 1 and isinstance(file, str)
        }
        self.claimed.update(shared)
        return [absent if file in shared else file for file in files]

    def _placeholder_values(self, name: str) -> list[str | None]:
        return [match[name] if name in match.re.groupindex else None for match in self.groups]

    def _split_by_placeholder(self) -> dict[str, list[int]]:
        """Returns each split's rows, by the {split} in the images' paths."""
        values = self._placeholder_values("split")
        default = UNASSIGNED if any(values) else "train"
        rows = collections.defaultdict(list)
        for row, value in enumerate(values):
            rows[value or default].append(row)
        splits = named_splits(sorted(rows))
        self.aliases = {spelt(name): split for split, name in splits.items()}
        return {split: rows[name] for split, name in splits.items()}

    def _split_by_lists(self, specs: Mapping[str, Sequence[str] | Reader]) -> dict[str, list[int]]:
        """Returns each split's rows, by its lists, its patterns or its reader."""
        rows: dict[str, list[int]] = {}
        for split, spec in specs.items():
            if isinstance(spec, Reader):
                rows[split] = list(self._resolve_lines(self._run_reader(spec) or (), spec.files[0]))
            elif list(spec) != [THE_REST]:
                rows[split] = sorted(
                    {row for pattern in spec for row in self._rows_of_pattern(split, pattern)}
                )
        if rest := next((split for split in specs if split not in rows), None):
            rows[rest] = sorted(set(range(len(self.images))).difference(*rows.values()))
        standard_names = {}
        if self._request.split_patterns:
            standard_names = {name: split for split, name in named_splits(rows).items()}
        self.aliases = {spelt(name): split for name, split in standard_names.items()}
        for name, spec in specs.items():
            if not isinstance(spec, Reader) and spec[0].endswith("/**"):
                self.aliases[spelt(name_of(spec[0].removesuffix("/**")))] = standard_names.get(name, name)
        splits = {standard_names.get(name, name): members for name, members in rows.items() if members}
        if "train" not in splits and "trainval" in splits and "validation" not in splits:
            splits["train"] = splits["trainval"]
        return splits

    def _rows_of_pattern(self, split: str, pattern: str) -> Iterable[int]:
        """Returns the images that a split's pattern matches, or else those in the lists that it matches."""
        is_users = bool(self._request.split_patterns)
        if not is_users:
            pattern = self.layout.prefix + pattern
        is_match = any_of([pattern, f"{pattern.rstrip('/')}/**"])
        if rows := [row for row, file in enumerate(self.images) if is_match(file)]:
            return rows
        lists = list(filter(any_of([pattern]), self.listing.others))
        if is_users and not lists:
            if not (self.listing.root / pattern).is_file():
                raise DataError(
                    f"splits gives {pattern!r} for {split}, but that matches no image and no list in "
                    f"{self.listing.root}. Give a path relative to that folder."
                )
            lists = [pattern]  # The list lies outside the folder.
        for file in lists:
            labels = self._resolve_lines(_parse_split_list(self._read_text(file)), file)
            rows += labels.keys()
            if is_users:
                self._listed_labels |= labels
        return rows

    def _read_text(self, file: str) -> str:
        self._text_files.append(file)
        return read_text(self.listing.root / file, self._request.encoding)

    def _run_reader(self, reader: Reader) -> Any:
        """Returns what a reader makes of its files, or None if any of them is absent."""
        matches = [self._files_matching([template], self.listing.others) for template in reader.files]
        if not all(matches):
            return None
        try:
            return reader.read(*(self._read_text(files[0]) for files in matches))
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(
                f"{self.listing.path(matches[0][0])} is not in the format of {self.layout.name} ({error!r}). "
                "Fetch it again, or describe the folder with files=."
            ) from None

    def _resolve_lines(self, lines: Lines, file: str) -> dict[int, Any]:
        """Returns the row of each image that a list names, with the label that the list gives it."""
        labels, absent = {}, []
        for number, (entry, label) in enumerate(lines):
            rows = self._rows_named(entry)
            if len(rows) > 1:
                raise DataError(
                    f"{entry!r} in {file} could mean {' or '.join(self.images[row] for row in rows[:2])}. "
                    "Put the folder in the list's lines, or say which files are the images with files=."
                )
            if rows:
                labels[rows[0]] = label
            elif number or has_image_suffix(entry) or re.search(r"\d", entry):  # Line 0 may be a header.
                absent.append(entry)
        # If a published list names no image that is there, its split may be a separate download.
        if absent and (labels or self._request.split_patterns) and not self._request.options.skip_bad_files:
            raise AmbiguityError(
                f"{self.listing.path(file)} names {len(absent):,} image(s) that are not there, such as "
                f"{absent[0]!r}. Fetch them.",
                ("To go on without them", {"skip_bad_files": True}),
            )
        return labels

    def _rows_named(self, entry: str) -> list[int]:
        """Returns the images that a list's entry could mean. Its path may be longer or shorter."""
        path = "/" + _comparable_path(entry.replace("\\", "/").removeprefix("./"))
        ending = "/".join(path[1:].split("/")[-2:])
        rows = self._rows_by_ending.get(ending) or self._rows_by_ending.get(name_of(path), [])
        paths = {row: "/" + _comparable_path(self.images[row]) for row in rows}
        rows = [row for row in rows if paths[row].endswith(path) or path.endswith(paths[row])]
        rows = [row for row in rows if paths[row] == path] or rows
        if len(rows) > 1:
            rows = [row for row in rows if suffix_of(self.images[row]) == suffix_of(entry)] or rows
        return rows

    @functools.cached_property
    def _rows_by_ending(self) -> dict[str, list[int]]:
        """The images' rows, both by "stem" and by "folder/stem"."""
        rows = collections.defaultdict(list)
        for row, file in enumerate(self.images):
            parts = _comparable_path(file).split("/")
            for ending in {parts[-1], "/".join(parts[-2:])}:
                rows[ending].append(row)
        return rows

    def _claim_files(self) -> None:
        """Adds the files of every split, and the layout's own text files, to `claimed`."""
        used = [row for rows in self.rows.values() for row in rows]
        for files in (self.images, *self.partners.values()):
            self.claimed.update(file for row in used if isinstance(file := files[row], str))
        self.claimed.update(self._text_files)
        self.claimed.update(os.path.relpath(file, self.listing.root) for file in self._yolo_files)
        if self.layout.unused:
            all_files = itertools.chain(self.listing.photos, self.listing.others)
            self.claimed.update(self._files_matching(self.layout.unused, all_files))
        if self._request.split_patterns:  # The user's splits replace the layout's own lists.
            self.claimed.update(self._files_matching(self.layout.required, self.listing.others))

    def _ordered_rows(self, split: str) -> list[int]:
        """Returns a split's rows in the order of a hash of their names, so that any slice mixes the classes.

        Saved positions depend on the exact strings that are hashed.
        """
        rows = self.rows[split]
        if not self.is_hashed:
            return sorted(rows, key=lambda row: in_number_order(self.images[row]))
        names = (self.groups[row].string[self.groups[row].end(BASE) :] for row in rows)
        has_masks = not self.partners.keys().isdisjoint(_MASK_FIELDS)
        keys = (name.rpartition(".")[0].casefold() if has_masks else f"/{name}" for name in names)
        return np.array(rows)[tfds_order(split, map(ascii, keys))].tolist()

    def _value_columns(self, rows: Sequence[int]) -> dict[str, Array]:
        """Returns the labels of some rows, and a column for each other placeholder that the user wrote."""
        columns = {}
        labels = [self.labels[row] for row in rows]
        if any(label is not None for label in labels):
            if self.classes:
                numbers = {name: number for number, name in enumerate(self.classes)}
                labels = [numbers.get(label, NO_LABEL) for label in labels]
            columns["label"] = array_of(labels)
        for name in dict.fromkeys(name for template in self._templates["image"] for name in template.names):
            if self.layout.is_given and name not in ("split", "label", FOLDERS):
                values = self._placeholder_values(name)
                columns[name] = array_of([values[row] for row in rows])
        return columns

    def _full_paths(self, files: Sequence[str | Missing], rows: Sequence[int]) -> list[str | Missing]:
        return [self.listing.path(file) if isinstance(file := files[row], str) else file for row in rows]

    def _name_and_kind(self, field: str, file: str, image: str) -> tuple[str, Kind]:
        """Returns the name and kind of a field of image files, given one of its files and that file's image.

        Masks take the name that the user's `roles` gives to a label map, if there is one.
        """
        given = self._request.roles
        if field in given:
            return field, given[field]
        if field in _MASK_FIELDS:
            names = (name for name in given if given[name] is LabelMapField and name not in self.partners)
            return next(names, SEGMENTATION), LabelMapField
        if is_label_map_of(self.listing.path(file), self.listing.path(image)):
            roles = {name: kind.role for name, kind in given.items()}
            raise AmbiguityError(
                f"The files of {field!r}, such as {file}, look like masks.",
                ("If they are", {"roles": {**roles, field: "label_map"}}),
                ("If they are images", {"roles": {**roles, field: "image"}}),
            )
        return field, ImageField


def _join_key(match: re.Match[str], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(match[name].casefold() if name in match.re.groupindex else "" for name in names)


def _comparable_path(path: str) -> str:
    """Returns a path in lower case, and without its suffix if that is an image's."""
    path = composed(path).casefold()
    return path.removesuffix(name_of(path)) + stem_of(path) if has_image_suffix(path) else path


def _parse_split_list(text: str) -> Lines:
    """Yields the image that each line names. If the line has exactly one more column, that is its label."""
    for line in map(str.strip, text.splitlines()):
        if not line or line.startswith("#"):
            continue
        # A name may contain spaces, so it ends at the first image suffix, if the line has one.
        ends = [*(separator.start() for separator in _SEPARATOR.finditer(line)), len(line)]
        end = next((end for end in ends if has_image_suffix(line[:end].rstrip('"'))), ends[0])
        others = list(filter(None, _SEPARATOR.split(line[end:])))
        is_label_with_spaces = len(others) > 1 and all(parse_number(cell) is None for cell in others)
        if is_label_with_spaces:
            others = [line[end:].strip(' \t,;"')]
        yield line[:end].strip('"'), others[0] if len(others) == 1 else None


def _read_sidecars(
    sidecars: Mapping[str, Sequence[str | Missing]], encoding: str | None, rows: range
) -> dict[str, Array]:
    """Reads the sidecar files of some rows. Each key of a JSON object becomes a column of its own."""
    records = [dict[str, Any]() for _ in rows]
    for field, paths in sidecars.items():
        for record, path in zip(records, paths[rows.start : rows.stop], strict=True):
            if isinstance(path, Missing):
                continue
            value: Any = read_text(path, encoding or "utf-8").strip()
            if path.lower().endswith(".json"):
                try:
                    value = json.loads(value)
                except (ValueError, RecursionError) as error:
                    raise DataError(f"{path} is not JSON ({error}). Fix it, or pass ignore=.") from None
            # A key of a JSON object never overrides the value of an earlier field.
            record.update((value | record) if isinstance(value, dict) else {field: value})
    names = dict.fromkeys(name for record in records for name in record)
    return {name: array_of([record.get(name) for record in records]) for name in names}

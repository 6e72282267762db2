"""A layout describes a folder with path templates and split lists, and gives a table for each split."""

import collections
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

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
from input_pipeline.formats.tables.survey import number_in
from input_pipeline.formats.tables.table import Array, Missing, PathTable, array_of, arrow
from input_pipeline.formats.templates import BASE, FOLDERS, Template, any_of
from input_pipeline.formats.tfds_files import tfds_order
from input_pipeline.schema import NO_LABEL, AmbiguityError, DataError, ImageField, Kind, LabelMapField
from input_pipeline.sources.roles import SEGMENTATION

THE_REST = "*"  # as a split's pattern

_MASK_FIELDS = (SEGMENTATION, "mask", "label", "labels")
_SEPARATOR = re.compile(r"[\s,;]+")

Lines = Iterable[tuple[str, Any]]  # Each names an image, and may give its label.


class Reader(NamedTuple):
    """Some text files of a published layout, and the function that reads them, in the same order."""

    files: Sequence[str]
    read: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A description of a folder.

    Attributes:
        name: What it is called in messages.
        files: Each field's templates, as in `load`. The first that fits a file is used.
        splits: Each split's lists or patterns, as in `load`, or a reader that gives its `Lines`.
        needs: Templates that some file must match for the folder to be taken for this layout.
        unread: Templates of the files that belong to it and are not read.
        labels: Gives the `Lines` that label the images.
        mask_classes: Gives the names of the masks' classes; or is their number.
        unlabelled: The splits whose masks are only placeholders.
        is_given: Whether a user wrote it. Its placeholders are then fields, and images may share a partner.
        prefix: The wrapper folders that all its paths lie in.
    """

    name: str
    files: Templates
    splits: Mapping[str, Sequence[str] | Reader] = dataclasses.field(default_factory=dict)
    needs: Sequence[str] = ()
    unread: Sequence[str] = ()
    labels: Reader | None = None
    mask_classes: Reader | int | None = None
    unlabelled: Sequence[str] = ()
    is_given: bool = False
    prefix: str = ""


def listed_lines(text: str) -> Lines:
    """Reads a list whose lines name an image each. One further column is its label."""
    for line in filter(None, map(str.strip, text.splitlines())):
        cells = list(_SEPARATOR.finditer(line))
        # A name may hold spaces, so it ends with the first image suffix, if it has one.
        ends = [*(cell.start() for cell in cells), len(line)]
        end = next((end for end in ends if has_image_suffix(line[:end].rstrip('"'))), ends[0])
        others = list(filter(None, _SEPARATOR.split(line[end:])))
        if len(others) > 1 and all(number_in(cell) is None for cell in others):  # It is a label with spaces.
            others = [line[end:].strip(' \t,;"')]
        if not line.startswith("#"):
            yield line[:end].strip('"'), others[0] if len(others) == 1 else None


class Match:
    """The files of a folder, as a layout explains them.

    Attributes:
        images: The files that are images of examples.
        groups: The values of each image's placeholders.
        partners: For each other field, each image's file.
        splits: The lists or patterns in use: the user's, or else the layout's.
        rows: The images of each split, by their places in `images`.
        aliases: The splits, by the names that their folders have.
        claimed: Every file that the layout explains.
    """

    def __init__(self, layout: Layout, listing: Listing, request: Request) -> None:
        self.layout, self.listing, self._request = layout, listing, request
        self._templates = {
            field: [Template(layout.prefix + text) for text in texts] for field, texts in layout.files.items()
        }
        self.claimed, self._texts, self._listed_labels = set[str](), list[str](), dict[int, Any]()
        self.aliases = dict[str, str]()
        self.splits: Mapping[str, Sequence[str] | Reader] = request.split_patterns or layout.splits
        self._find_files()
        self.rows = self._by_lists() if self.splits else self._by_placeholder()
        if layout.labels and (lines := self._read(layout.labels)):
            self._listed_labels |= self._rows_named(lines, self._texts[-1])
        self._mask_classes = self._read_mask_classes()
        used = [row for rows in self.rows.values() for row in rows]
        for files in (self.images, *self.partners.values()):
            self.claimed.update(file for row in used if isinstance(file := files[row], str))
        self.claimed.update(self._texts)
        if layout.unread:
            self.claimed.update(self._matching(layout.unread))
        if request.split_patterns:  # The layout's own lists give way.
            self.claimed.update(self._matching(layout.needs, listing.others))

    @property
    def joins(self) -> bool:
        """Whether it found images, and a mask for any of them if it has masks."""
        masks = (own for field, own in self.partners.items() if field in _MASK_FIELDS)
        return bool(self.rows) and all(any(isinstance(file, str) for file in own) for own in masks)

    @property
    def is_hashed(self) -> bool:
        """Whether `order` is that of a hash. A .npy file for each image keeps the order of its name."""
        return not self.images[0].lower().endswith(".npy")

    def _matching(self, texts: Iterable[str], files: Iterable[str] | None = None) -> list[str]:
        files = itertools.chain(self.listing.photos, self.listing.others) if files is None else files
        return list(filter(any_of(self.layout.prefix + text for text in texts), files))

    def _matches(self, template: Template) -> Iterator[tuple[str, re.Match[str]]]:
        """A template that ends in a wildcard takes only images."""
        files = self.listing.images
        if not template.takes_any_suffix:
            files = [*self.listing.photos, *self.listing.others]
        return ((file, found) for file in files if (found := template.match(composed(file))))

    def _find_files(self) -> None:
        images, lengths = dict[str, re.Match[str]](), dict[re.Pattern[str], int]()
        for template in reversed(self._templates["image"]):
            images.update(own := dict(self._matches(template)))
            lengths |= {found.re: template.literal_length for found in itertools.islice(own.values(), 1)}
        shared = {name for template in self._templates["image"] for name in template.names}
        indices = collections.defaultdict(list)
        for field, template in ((k, x) for k, own in self._templates.items() if k != "image" for x in own):
            names, index = [name for name in template.names if name in shared], collections.defaultdict(list)
            if not {*names} - {FOLDERS}:
                raise ValueError(
                    f"The template {template.text!r} shares no placeholder with the images', so its files "
                    "cannot be joined to them. Write {name} in both."
                )
            if not self.layout.is_given and template.base in {x.base for x in self._templates["image"]}:
                names.append(BASE)  # A file beside the images belongs to one in its own folder.
            for file, found in self._matches(template):
                # A file that fits two fields' templates belongs to the more specific one.
                if file not in images or lengths[images[file].re] < template.literal_length:
                    images.pop(file, None)
                    index[_key(found, names)].append(file)
            indices[field].append((names, index))
        self.images, self.groups = list(images), list(images.values())
        self.partners = {field: self._joined(field, own) for field, own in indices.items()}

    def _joined(self, field: str, indices: Sequence[tuple[list[str], Mapping[Any, Any]]]) -> list[Any]:
        def partner(groups: re.Match[str]) -> str | Missing:
            files: Sequence[str] = next(
                filter(None, (index.get(_key(groups, names)) for names, index in indices)), []
            )
            self.claimed.update(files if len(files) > 1 else ())
            if len(files) > 1:
                return Missing(f"its {field} could be {' or '.join(files[:3])}")
            return files[0] if files else lacking

        lacking = Missing(f"it has no {'mask' if field in _MASK_FIELDS else field} of its own")
        files = list(map(partner, self.groups))
        if self.layout.is_given:
            return files
        counts = collections.Counter(files)  # An image must not get the mask of its namesake.
        self.claimed.update(file for file, count in counts.items() if count > 1 and isinstance(file, str))
        return [file if counts[file] == 1 or isinstance(file, Missing) else lacking for file in files]

    def _values(self, name: str) -> list[str | None]:
        return [groups[name] if name in groups.re.groupindex else None for groups in self.groups]

    def _by_placeholder(self) -> dict[str, list[int]]:
        rows, values = collections.defaultdict(list), self._values("split")
        nameless = UNASSIGNED if any(values) else "train"
        for row, value in enumerate(values):
            rows[value or nameless].append(row)
        splits = named_splits(sorted(rows))
        self.aliases = {spelt(name): split for split, name in splits.items()}
        return {split: rows[name] for split, name in splits.items()}

    def _by_lists(self) -> dict[str, list[int]]:
        rows = dict[str, list[int]]()
        for split, own in self.splits.items():
            if isinstance(own, Reader):
                rows[split] = list(self._rows_named(self._read(own) or (), own.files[0]))
            elif list(own) != [THE_REST]:
                rows[split] = sorted({row for text in own for row in self._rows_in(split, text)})
        if rest := next((split for split in self.splits if split not in rows), None):
            rows[rest] = sorted(set(range(len(self.images))).difference(*rows.values()))
        names = (
            {own: split for split, own in named_splits(rows).items()} if self._request.split_patterns else {}
        )
        self.aliases = {spelt(own): split for own, split in names.items()}
        for split, own in self.splits.items():
            if not isinstance(own, Reader) and own[0].endswith("/**"):
                self.aliases[spelt(name_of(own[0].removesuffix("/**")))] = names.get(split, split)
        splits = {names.get(split, split): own for split, own in rows.items() if own}
        if "train" not in splits and "trainval" in splits and "validation" not in splits:
            splits["train"] = splits["trainval"]
        return splits

    def _rows_in(self, split: str, text: str) -> Iterable[int]:
        """Returns the images that a split's pattern matches, or that the lists that it matches name."""
        pattern = text if self._request.split_patterns else self.layout.prefix + text
        is_match = any_of([pattern, f"{pattern.rstrip('/')}/**"])
        if rows := [row for row, file in enumerate(self.images) if is_match(file)]:
            return rows
        lists = list(filter(any_of([pattern]), self.listing.others))
        if not lists and self._request.split_patterns and (self.listing.root / text).is_file():
            lists = [text]  # It lies outside the folder.
        if not lists and self._request.split_patterns:
            raise DataError(
                f"splits gives {text!r} for {split}, but that matches no image and no list in "
                f"{self.listing.root}. Give a path relative to that folder."
            )
        for file in lists:
            named = self._rows_named(listed_lines(self._text(file)), file)
            rows += named
            self._listed_labels |= named if self._request.split_patterns else {}
        return rows

    def _text(self, file: str) -> str:
        self._texts.append(file)
        return read_text(self.listing.root / file, self._request.encoding)

    def _read(self, reader: Reader) -> Any:
        files = [self._matching([text], self.listing.others)[:1] for text in reader.files]
        if not all(files):
            return None
        try:
            return reader.read(*(self._text(own[0]) for own in files))
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(
                f"{self.listing.path(files[0][0])} is not as {self.layout.name} has it ({error!r}). Fetch it "
                "again, or describe the folder with files=."
            ) from None

    def _read_mask_classes(self) -> Sequence[str] | int | None:
        classes = self.layout.mask_classes
        return self._read(classes) if isinstance(classes, Reader) else classes

    @functools.cached_property
    def _rows_by_ending(self) -> dict[str, list[int]]:
        """The images by their stems, and by their folders' names with their stems."""
        rows = collections.defaultdict(list)
        for row, file in enumerate(self.images):
            parts = _without_suffix(file).split("/")
            for ending in {parts[-1], "/".join(parts[-2:])}:
                rows[ending].append(row)
        return rows

    def _rows_named(self, lines: Lines, file: str) -> dict[int, Any]:
        """Returns the label of each image that a list names, by its row."""
        labels, absent = dict[int, Any](), list[str]()
        for number, (entry, label) in enumerate(lines):
            path = f"/{_without_suffix(entry.replace(chr(92), '/').removeprefix('./'))}"
            index, ending = self._rows_by_ending, "/".join(path[1:].split("/")[-2:])
            rows = index.get(ending) or index.get(name_of(path), [])
            own = {row: f"/{_without_suffix(self.images[row])}" for row in rows}
            rows = [row for row in rows if own[row].endswith(path) or path.endswith(own[row])]
            rows = [row for row in rows if own[row] == path] or rows
            if len(rows) > 1:
                rows = [row for row in rows if suffix_of(self.images[row]) == suffix_of(entry)] or rows
            if len(rows) > 1:
                raise DataError(
                    f"{entry!r} in {file} could mean {' or '.join(self.images[row] for row in rows[:2])}. "
                    "Put the folder in the list's lines, or say which files are the images with files=."
                )
            if rows:
                labels[rows[0]] = label
            elif number or has_image_suffix(entry) or re.search(r"\d", entry):  # The first may be a header.
                absent.append(entry)
        # A published list may be of a split that is a separate download.
        if absent and (labels or self._request.split_patterns) and not self._request.options.skip_bad_files:
            raise AmbiguityError(
                f"{self.listing.path(file)} names {len(absent):,} image(s) that are not there, such as "
                f"{absent[0]!r}. Fetch them.",
                ("To go on without them", {"skip_bad_files": True}),
            )
        return labels

    @functools.cached_property
    def labels(self) -> list[Any]:
        """Each image's label, or None: from its path, or else from a list, or else from ImageNet's names."""
        labels: list[Any] = self._values("label")
        for row, label in self._listed_labels.items():
            labels[row] = label if labels[row] is None else labels[row]
        if not self.layout.is_given:
            known = set(labels) if self.layout.labels is None else set()
            for rows in (rows for rows in self.rows.values() if labels[rows[0]] is None):
                names = (name_of(self.images[row]) for row in rows)
                for row, wnid in zip(rows, wnids_from_names(names, known), strict=False):
                    labels[row] = wnid
        return labels

    @functools.cached_property
    def classes(self) -> list[str] | None:
        """The classes' names in label order, if the labels are names. Every split has the train split's."""
        own = [self.labels[row] for row in self.rows.get("train", ())]
        names = [label for label in (own if any(own) else self.labels) if label is not None]
        if not names or not isinstance(names[0], str):
            return None
        if any(
            isinstance(number_in(x), float) or is_not_available(x) for x in {*self._listed_labels.values()}
        ):
            return None
        if given := self._request.class_names:
            return list(map(composed, given))
        # A held-out folder that is loaded by its own path numbers its classes as the train folder does.
        for folder in train_beside(self.listing.root)[:1]:
            if {*names} <= (theirs := {composed(name) for name in subfolders(folder)}):
                return folder_classes(theirs)
        return folder_classes(set(names))

    def strangers(self, split: str) -> dict[str, str]:
        """Returns a file of each of a split's classes that is not among `classes`."""
        if self.classes is None:
            return {}
        known = {*self.classes, None}
        return {self.labels[x]: self.images[x] for x in self.rows[split] if self.labels[x] not in known}

    def order(self, split: str) -> list[int]:
        """Returns a split's images in the order of a hash of their names, so that slices mix the classes.

        Saved positions depend on the names that are hashed.
        """
        rows = self.rows[split]
        if not self.is_hashed:
            return sorted(rows, key=lambda row: in_number_order(self.images[row]))
        names = (self.groups[row].string[self.groups[row].end(BASE) :] for row in rows)
        has_masks = not self.partners.keys().isdisjoint(_MASK_FIELDS)
        keys = (name.rpartition(".")[0].casefold() if has_masks else f"/{name}" for name in names)
        return np.array(rows)[tfds_order(split, map(ascii, keys))].tolist()

    def table(self, split: str) -> PathTable:
        rows, pa = self.order(split), arrow()
        columns, class_names = dict[str, Array](), dict[str, Sequence[str]]()
        labels = [self.labels[row] for row in rows]
        if any(label is not None for label in labels):
            if self.classes:
                numbers = {name: number for number, name in enumerate(self.classes)}
                labels, class_names["label"] = [numbers.get(x, NO_LABEL) for x in labels], self.classes
            columns["label"] = array_of(labels)
        names = dict.fromkeys(name for template in self._templates["image"] for name in template.names)
        for name in (x for x in names if self.layout.is_given and x not in ("split", "label", FOLDERS)):
            values = self._values(name)
            columns[name] = array_of([values[row] for row in rows])
        paths: dict[str, Sequence[str | Missing]] = {"image": self._paths(self.images, rows)}
        roles, notes = dict[str, Kind](), {}
        for field, files in self.partners.items():
            first = next((row for row in rows if isinstance(files[row], str)), None)
            if first is None or split in self.layout.unlabelled:
                continue
            if not has_image_suffix(files[first]) and suffix_of(files[first]):
                notes[field] = self._paths(files, rows)
                continue
            name, roles[name] = self._role(field, files[first], self.images[first])
            paths[name] = self._paths(files, rows)
            if isinstance(self._mask_classes, Sequence):
                class_names[name] = self._mask_classes
        sources = [*map(self.listing.path, self._texts)]
        sources += [path for own in notes.values() for path in own if isinstance(path, str)]
        table = PathTable(pa.table(columns), paths, sources, version=class_names)
        table.read_more = functools.partial(_read_notes, notes, self._request.encoding)
        table.label = ["label"] if "label" in columns or "label" in notes else []
        table.class_names, table.roles = class_names, roles
        table.mask_classes = self._mask_classes if isinstance(self._mask_classes, int) else 0
        return table

    def _paths(self, files: Sequence[str | Missing], rows: Sequence[int]) -> list[str | Missing]:
        return [self.listing.path(file) if isinstance(file := files[row], str) else file for row in rows]

    def _role(self, field: str, file: str, image: str) -> tuple[str, Kind]:
        """Returns a partner's name and role. Masks take the name that `roles` gives a label map."""
        given = self._request.roles
        if field in given:
            return field, given[field]
        if field in _MASK_FIELDS:
            names = [
                name for name, role in given.items() if role is LabelMapField and name not in self.partners
            ]
            return names[0] if names else SEGMENTATION, LabelMapField
        if is_label_map_of(self.listing.path(file), self.listing.path(image)):
            others = {name: role.role for name, role in given.items()}
            raise AmbiguityError(
                f"The files of {field!r}, such as {file}, look like masks.",
                ("If they are", {"roles": {**others, field: "label_map"}}),
                ("If they are images", {"roles": {**others, field: "image"}}),
            )
        return field, ImageField


def _key(groups: re.Match[str], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(groups[name].casefold() if name in groups.re.groupindex else "" for name in names)


def _without_suffix(path: str) -> str:
    name = composed(path).casefold()
    return name[: len(name) - len(name_of(name))] + stem_of(name) if has_image_suffix(name) else name


def _read_notes(
    notes: Mapping[str, Sequence[str | Missing]], encoding: str | None, rows: range
) -> dict[str, Array]:
    """Reads the text files beside some images. The keys of a JSON object are columns of their own."""
    records = [dict[str, Any]() for _ in rows]
    for field, paths in notes.items():
        for record, path in zip(records, paths[rows.start : rows.stop], strict=True):
            if isinstance(path, Missing):
                continue
            value: Any = read_text(path, encoding or "utf-8").strip()
            if path.lower().endswith(".json"):
                try:
                    value = json.loads(value)
                except (ValueError, RecursionError) as error:
                    raise DataError(f"{path} is not JSON ({error}). Fix it, or pass ignore=.") from None
            record.update(value | record if isinstance(value, dict) else {field: value})
    names = dict.fromkeys(name for record in records for name in record)
    return {name: array_of([record.get(name) for record in records]) for name in names}

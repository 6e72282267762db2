"""Joins sources end to end."""

import dataclasses
import logging
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.schema import (
    PART,
    TEXT_LIST,
    DataError,
    Field,
    Info,
    LabelMapField,
    Rows,
    TextListField,
    is_extension,
    text_lists,
)
from input_pipeline.sources.classes import class_numbers, has_classes, widest, with_shared_classes
from input_pipeline.sources.source import Source, WithInfo
from input_pipeline.store.remote import Remote

_MAX_DEPTH = 50  # Reading, hashing or pickling much deeper nesting would exceed Python's recursion limit.

_log = logging.getLogger(__name__)


def concat(*sources: Source, replace_part: bool = False) -> Source:
    """Joins sources end to end, without copying them.

    The result has the extra field `"part"`, which is 0 for the examples of the first source, 1 for those of
    the second, and so on. The orders `mixture` and `staged` sample by part.

    - **Images** must be either all encoded, with any sizes, or all arrays of one shape. The sources must have
      the same `pixel_range` and the same roles.
    - **Integer labels** keep their numbers, so the sources' class names must agree. Load each source with the
      same `class_names`, which may list the classes of all of them. String labels get one shared numbering.
    - **A field that only some sources have** is left out, with a warning. If that field is `"image"` or
      `"label"`, `DataError` is raised instead.
    - **Text** becomes tuples of strings if one source has a single string for each example and another has
      several.

    Args:
        *sources: The sources to join.
        replace_part: Whether to replace a source's own `"part"` field, such as a saved `concat` has. By
            default such a source is rejected.

    Raises:
        DataError: If the sources' images, labels, classes, roles or pixel ranges do not match.

    Example:
        both = ip.concat(public, own)
        loader = ip.Loader(both, 40, order=ip.orders.mixture([0.7, 0.3]))
    """
    if not (sources and all(isinstance(source, Source) for source in sources)):
        raise ValueError("concat takes each source as its own argument: concat(a, b), or concat(*sources).")
    for number, source in enumerate(sources):
        if PART in source.info.fields and not (source.unselected.part_sizes or replace_part):
            raise DataError(
                f"Source {number} ({source.info.name}) has a field {PART!r}, which concat would replace with "
                "the number of each example's source. Rename the field, or pass replace_part=True."
            )
    names = [source.info.fields.keys() - {PART} for source in sources]
    dropped = set.union(*names) - set.intersection(*names)
    for name in ("image", "label"):
        if name in dropped:
            lacking = [name in own for own in names].index(False)
            raise DataError(f"Cannot join sources when part {lacking} lacks {name!r}. For no label, give -1.")
    if dropped:
        message = "concat leaves out the fields that only some parts have: %s."
        _log.warning(message, ", ".join(sorted(dropped)))
    parts = {f"part {number} ({source.info.name})": source for number, source in enumerate(sources)}
    return Concatenation(parts, without={*dropped, PART}, numbered=True)


class _Join(NamedTuple):
    """Stands for one concatenation of `size` sources, in the postfix expression that gives a digest."""

    size: int
    is_numbered: bool


class Concatenation(Source):
    """Several sources with the same fields and classes, end to end.

    A part that is itself a concatenation is replaced by the sources that it reads from, here called leaves.
    So adding one part at a time does not make reading any deeper.

    Args:
        sources: The parts. Their keys are used in errors.
        without: Fields to leave out.
        numbered: Whether to add the field "part".
    """

    def __init__(
        self, sources: Mapping[str, Source], without: Collection[str] = (), *, numbered: bool = False
    ) -> None:
        sources = with_shared_classes(sources)
        parts = list(sources.values())
        info = _joined_info(sources, without)
        super().__init__(sum(map(len, parts)), _numbered_info(info, parts) if numbered else info)
        self.part_sizes = tuple(map(len, parts)) if numbered else ()
        self.bytes_held = max(part.bytes_held for part in parts)
        self._part_ends = np.cumsum(self.part_sizes)
        self._postfix: list[Source | _Join] = []
        for part in parts:
            inner = part.parent if isinstance(part, WithInfo) else part
            if isinstance(inner, Concatenation) and PART not in info.fields:
                self._postfix += inner._postfix  # noqa: SLF001
            else:
                self._postfix.append(part)
        self._postfix.append(_Join(len(parts), numbered))
        self._leaves = [item for item in self._postfix if isinstance(item, Source)]
        self._leaf_starts = np.cumsum([0, *map(len, self._leaves[:-1])])
        # A selection from a concatenation cannot be flattened.
        nested = [leaf.unselected for leaf in self._leaves if isinstance(leaf.unselected, Concatenation)]
        self.depth: int = 1 + max((inner.depth for inner in nested), default=0)
        if self.depth > _MAX_DEPTH:
            raise ValueError(
                f"concat and select are nested more than {_MAX_DEPTH} deep. Join all the sources first and "
                "select once, or use source.save and load the copy."
            )

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        shares, unsort = self._by_leaf(ids)
        stored = self._stored_fields(fields)
        pieces = [self._read_leaf(leaf, leaf_ids, stored) for leaf, leaf_ids in shares]
        rows = {}
        for name in fields:
            if name in stored:
                values = np.concatenate([piece[name] for piece in pieces])[unsort]
            else:
                values = np.searchsorted(self._part_ends, ids, side="right")
            is_number = values.dtype.kind in "biuf"
            rows[name] = values.astype(self.info.fields[name].dtype, copy=False) if is_number else values
        return rows

    def _read_leaf(self, leaf: Source, ids: np.ndarray, fields: Sequence[str]) -> Rows:
        """Reads from one leaf. Its single texts become tuples, where another leaf has several."""
        rows = leaf.read(ids, fields)
        for name in fields:
            is_list = isinstance(self.info.fields[name], TextListField)
            if is_list and not isinstance(leaf.info.fields[name], TextListField):
                rows[name] = text_lists(name, rows[name])
        return rows

    def _stored_fields(self, fields: Sequence[str]) -> Sequence[str]:
        """Returns the fields that are read from the leaves, which leaves out a "part" that is computed."""
        return [name for name in fields if name != PART] if self.part_sizes else fields

    def _by_leaf(self, ids: np.ndarray) -> tuple[list[tuple[Source, np.ndarray]], np.ndarray]:
        """Returns each leaf with its own ids, and the indices that put their rows in the order of `ids`."""
        owners = np.searchsorted(self._leaf_starts, ids, side="right") - 1
        numbers = np.unique(owners).tolist() or [0]
        shares = [(self._leaves[n], ids[owners == n] - self._leaf_starts[n]) for n in numbers]
        return shares, np.argsort(np.argsort(owners, kind="stable"))

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        shares, unsort = self._by_leaf(ids)
        known = [sizes for leaf, leaf_ids in shares if (sizes := leaf.photo_sizes(leaf_ids)) is not None]
        return np.concatenate(known)[unsort] if len(known) == len(shares) else None

    def bounds(self, name: str) -> tuple[int, int] | None:
        if name == PART and self.part_sizes:
            return 0, len(self.part_sizes) - 1
        known = [bounds for leaf in self._leaves if (bounds := leaf.bounds(name))]
        return (min(map(min, known)), max(map(max, known))) if len(known) == len(self._leaves) else None

    @property
    def remotes(self) -> Sequence[Remote]:
        return [remote for leaf in self._leaves for remote in leaf.remotes]

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        stored = self._stored_fields(fields)
        return [leaf.fetch_ahead(leaf_ids, stored) for leaf, leaf_ids in self._by_leaf(ids)[0]]

    def origins(self, ids: np.ndarray) -> list[tuple[Hashable, np.ndarray]]:
        return [origin for leaf, leaf_ids in self._by_leaf(ids)[0] for origin in leaf.origins(leaf_ids)]

    @property
    def labels_digest(self) -> str | None:
        digests = [item.labels_digest for item in self._postfix if isinstance(item, Source)]
        return digest_of(digests) if any(digests) else None

    def _digest(self) -> str:
        """Hashes the parts' digests. Nested concatenations are worked out on a stack, without recursion."""
        stack: list[str] = []
        for item in self._postfix:
            if isinstance(item, Source):
                stack.append(item.digest)
            else:
                joined = digest_of(*stack[-item.size :])
                stack[-item.size :] = [digest_of("concat", joined) if item.is_numbered else joined]
        return stack[0]


def _numbered_info(info: Info, parts: Sequence[Source]) -> Info:
    name = "+".join(dict.fromkeys(part.info.name for part in parts))
    origin = "; ".join(dict.fromkeys(part.info.origin for part in parts if part.info.origin))
    fields = {**info.fields, PART: Field((), np.dtype(np.int32))}
    return dataclasses.replace(info, name=name, origin=origin, fields=fields, store=None)


def _joined_info(sources: Mapping[str, Source], without: Collection[str]) -> Info:
    """Returns the info of the joined sources, or raises DataError if they do not match."""
    infos = {key: source.info.without(without) for key, source in sources.items()}
    first_key, first = next(iter(infos.items()))
    fields = dict(first.fields)
    for key, info in infos.items():
        cannot_join = f"Cannot join {first_key} and {key}"
        if info.encoded != first.encoded:
            raise DataError(
                f"{cannot_join}, whose images differ in size or kind: one has encoded images, and the "
                "other has arrays. Load each alone."
            )
        for attribute in ("roles", "pixel_range"):
            ours, theirs = getattr(first, attribute), getattr(info, attribute)
            if ours != theirs:
                raise DataError(f"{cannot_join}: their {attribute} are {ours} and {theirs}. Make them agree.")
        for name in {**first.fields, **info.fields}:
            common = _common_field(fields.get(name), info.fields.get(name))
            if common is None:
                raise DataError(
                    f"{cannot_join}, whose fields differ: {name!r} is {fields.get(name)} and "
                    f"{info.fields.get(name)}. Convert one, or load each alone."
                )
            fields[name] = common
    if any(info.num_classes for info in infos.values()):
        infos = {key: _with_class_count(info, sources[key]) for key, info in infos.items()}
    joined = widest(list(infos.values()))
    # An object's labels are not read ahead, so it may have more classes than the parts that were counted.
    has_uncounted_part = any(
        x.is_user_object and has_classes(x) and not x.num_classes for x in infos.values()
    )
    have_same_ids = all(info.category_ids == first.category_ids for info in infos.values())
    return dataclasses.replace(
        joined,
        fields=fields,
        num_classes=None if has_uncounted_part and "label" not in joined.label_names else joined.num_classes,
        is_user_object=any(info.is_user_object for info in infos.values()),
        generated=any(info.generated for info in infos.values()),
        category_ids=first.category_ids if have_same_ids else None,
    )


def _with_class_count(info: Info, source: Source) -> Info:
    """Counts the classes of a source that has no count but is cheap to scan, such as a saved object."""
    if info.num_classes or info.is_user_object or not has_classes(info):
        return info
    largest = max(source.bounds("label") or [class_numbers(source).max()])
    return dataclasses.replace(info, num_classes=max(int(largest) + 1, 0))


def _common_field(ours: Field | None, theirs: Field | None) -> Field | None:
    """Returns a field that holds the values of both, or None if there is none.

    Encoded images may differ in size. Scalars, vectors and label maps may differ in the width of their dtype.
    """
    if ours is None or theirs is None:
        return None
    if isinstance(ours, TextListField) or isinstance(theirs, TextListField):
        are_texts = all(field.shape == () and field.dtype.kind in "UTO" for field in (ours, theirs))
        return TEXT_LIST if are_texts else None
    if ours == theirs:
        return ours
    if is_extension(ours.dtype) or is_extension(theirs.dtype):
        return None
    if ours.is_encoded and (ours.shape[2:], ours.dtype) == (theirs.shape[2:], theirs.dtype):
        return ours._replace(shape=(None, None, *ours.shape[2:]))
    dtype_kinds = {ours.dtype.kind, theirs.dtype.kind}
    is_label_map = isinstance(ours, LabelMapField) and not (ours.is_encoded or theirs.is_encoded)
    are_like_numbers = len(ours.shape) < 2 and (dtype_kinds <= {"i", "u"} or dtype_kinds == {"f"})
    if ours.shape == theirs.shape and (is_label_map or are_like_numbers):
        dtype = np.promote_types(ours.dtype, theirs.dtype)
        return ours._replace(dtype=dtype) if dtype.kind in dtype_kinds else None
    return None

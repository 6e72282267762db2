"""Joining sources."""

import dataclasses
import logging
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.images.photo import stacked
from input_pipeline.schema import PART, DataError, Field, ImageField, Info, Rows
from input_pipeline.sources.classes import widest, with_shared_classes
from input_pipeline.sources.fields import as_photo
from input_pipeline.sources.objects import AS_PHOTO
from input_pipeline.sources.source import Source
from input_pipeline.store.remote import Remote

_log = logging.getLogger(__name__)


def concat(*sources: Source, replace_part: bool = False) -> Source:
    """The sources end to end, with the fields that all have, and "part": 0 for the first, 1 for the next.

    Their images must be all photos, or all arrays of one shape, and their classes must agree. A source
    that has a field "part" of its own is refused, unless `replace_part` says that it may be replaced.
    """
    if not (sources and all(isinstance(each, Source) for each in sources)):
        raise ValueError("concat takes sources, one to an argument: concat(a, b), or concat(*sources).")
    for number, each in enumerate(sources):
        if PART in each.info.fields and not (each.unselected.part_sizes or replace_part):
            raise DataError(
                f"Source {number} ({each.info.name}) has a field {PART!r}, which concat would replace with "
                "the number of each example's source. Rename the field, or pass replace_part=True."
            )
    fields = [each.info.fields.keys() - {PART} for each in sources]
    if (dropped := set.union(*fields) - set.intersection(*fields)) & {"image", "label"}:
        name = min(dropped & {"image", "label"})
        lacking = next(n for n, own in enumerate(fields) if name not in own)
        raise DataError(f"Cannot join sources when part {lacking} lacks {name!r}. For no label, give -1.")
    if dropped:
        _log.warning(
            "concat leaves out the fields that only some parts have: %s.", ", ".join(sorted(dropped))
        )
    return _Numbered({f"part {n} ({x.info.name})": x for n, x in enumerate(sources)}, {*dropped, PART})


class Concatenation(Source):
    """Several sources with the same fields and classes, end to end. Their keys are for messages."""

    def __init__(self, sources: Mapping[str, Source], without: Collection[str] = ()) -> None:
        sources = with_shared_classes(sources)
        self._parts = parts = list(sources.values())
        info = _joined({key: _without(part.info, without) for key, part in sources.items()})
        super().__init__(sum(map(len, parts)), info)
        self._starts = np.cumsum([0, *map(len, parts[:-1])])
        self.bytes_held = max(part.bytes_held for part in parts)

    @property
    def remotes(self) -> Sequence[Remote]:
        return [remote for part in self._parts for remote in part.remotes]

    def _owners(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, ids, side="right") - 1

    def _by_part(self, ids: np.ndarray) -> tuple[list[tuple[Source, np.ndarray]], np.ndarray]:
        """Each part with its own ids, and the order that puts their rows back as `ids` has them."""
        owners = self._owners(ids)
        numbers = np.unique(owners).tolist() or [0]
        shares = [(self._parts[n], ids[owners == n] - self._starts[n]) for n in numbers]
        return shares, np.argsort(np.argsort(owners, kind="stable"))

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        shares, back = self._by_part(ids)
        pieces = [_read(part, own, fields) for part, own in shares]
        rows = {name: np.concatenate([piece[name] for piece in pieces])[back] for name in fields}
        types = {k: self.info.fields[k].dtype for k, v in rows.items() if v.dtype.kind in "biuf"}
        return rows | {name: rows[name].astype(dtype, copy=False) for name, dtype in types.items()}

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        return [part.fetch_ahead(own, fields) for part, own in self._by_part(ids)[0]]

    def bounds(self, name: str) -> tuple[int, int] | None:
        known = [bounds for part in self._parts if (bounds := part.bounds(name))]
        return (min(min(known)), max(map(max, known))) if len(known) == len(self._parts) else None

    def origins(self, ids: np.ndarray) -> list[tuple[Hashable, np.ndarray]]:
        return [origin for part, own in self._by_part(ids)[0] for origin in part.origins(own)]

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        shares, back = self._by_part(ids)
        known = [sizes for part, own in shares if (sizes := part.photo_sizes(own)) is not None]
        return np.concatenate(known)[back] if len(known) == len(shares) else None

    def _digest(self) -> str:
        return digest_of(*(part.digest for part in self._parts))


class _Numbered(Concatenation):
    """Each example also has its source's number."""

    def __init__(self, sources: Mapping[str, Source], without: Collection[str]) -> None:
        super().__init__(sources, without)
        name = "+".join(dict.fromkeys(part.info.name for part in self._parts))
        origin = "; ".join(dict.fromkeys(part.info.origin for part in self._parts if part.info.origin))
        fields = {**self.info.fields, PART: Field((), np.dtype(np.int32))}
        self.info = dataclasses.replace(self.info, name=name, origin=origin, fields=fields, store=None)
        self.part_sizes = tuple(map(len, self._parts))

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        rows = super().read(ids, [name for name in fields if name != PART])
        return {name: self._owners(ids).astype(np.int32) if name == PART else rows[name] for name in fields}

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        return super().fetch_ahead(ids, [name for name in fields if name != PART])

    def bounds(self, name: str) -> tuple[int, int] | None:
        return (0, len(self._parts) - 1) if name == PART else super().bounds(name)

    def _digest(self) -> str:
        return digest_of("concat", super()._digest())


def _read(part: Source, ids: np.ndarray, fields: Sequence[str]) -> Rows:
    """Beside an object whose large images are read as photos, so are a part's arrays."""
    if part.info.is_user_object or AS_PHOTO not in fields:
        return part.read(ids, fields)
    rows = part.read(ids, ["image" if name == AS_PHOTO else name for name in fields])
    return rows | {AS_PHOTO: stacked(as_photo(image, ImageField, "") for image in rows["image"])}


def _without(info: Info, names: Collection[str]) -> Info:
    about = ("fields", "label_names")
    kept = {key: {k: v for k, v in getattr(info, key).items() if k not in names} for key in about}
    return dataclasses.replace(info, **kept)  # type: ignore[arg-type]


def _joined(infos: Mapping[str, Info]) -> Info:
    (first, info), fields = next(iter(infos.items())), dict[str, Field]()
    for key, other in infos.items():
        if other.encoded != info.encoded:
            raise DataError(
                f"Cannot join {first} and {key}, whose images differ in size or kind: one has photos, and "
                "the other arrays. Load each alone."
            )
        for about in ("roles", "pixel_range"):
            if (ours := getattr(info, about)) != (theirs := getattr(other, about)):
                raise DataError(f"Cannot join {first} and {key}: their {about} are {ours} and {theirs}.")
        for name in {**info.fields, **other.fields}:
            pair = fields.get(name, info.fields.get(name)), other.fields.get(name)
            if not (field := _common(*pair, any_size=name in info.fields and info.fields[name].is_encoded)):
                raise DataError(
                    f"Cannot join {first} and {key}, whose fields differ: {name!r} is {pair[0]} and "
                    f"{pair[1]}. Convert one, or load each alone."
                )
            fields[name] = field
    is_user_object = any(each.is_user_object for each in infos.values())
    generated = any(each.generated for each in infos.values())
    return dataclasses.replace(
        widest(list(infos.values())), fields=fields, is_user_object=is_user_object, generated=generated
    )


def _common(ours: Field | None, theirs: Field | None, *, any_size: bool) -> Field | None:
    """Photos may differ in size, and single numbers of one kind in width."""
    if ours is None or theirs is None or ours == theirs:
        return ours if ours == theirs else None
    if any_size and (ours.shape[2:], ours.dtype) == (theirs.shape[2:], theirs.dtype):
        return ours._replace(shape=(None, None, *ours.shape[2:]))
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    if ours.shape == theirs.shape and len(ours.shape) < 2 and (kinds <= {"i", "u"} or kinds == {"f"}):
        dtype = np.promote_types(ours.dtype, theirs.dtype)
        return ours._replace(dtype=dtype) if dtype.kind in kinds else None
    return None

"""Orders that take turns among groups of examples, and go through each group before repeating any of it."""

import abc
import functools
import logging
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from input_pipeline import hashing
from input_pipeline.orders.order import Drawn, Examples, Fitted, Order, Stream, permute
from input_pipeline.orders.weights import checked_weights
from input_pipeline.schema import NO_LABEL, PART, is_plus_or_minus_one, one_value_each, whole_number

_LARGEST_DENOMINATOR = 2**30

_log = logging.getLogger(__name__)


class Groups(NamedTuple):
    sizes: np.ndarray
    members: np.ndarray | None = None  # the ids, group by group, unless they lie so already


class _InTurns(Order):
    @abc.abstractmethod
    def groups(self, source: Examples) -> Groups: ...

    @abc.abstractmethod
    def turns(self, positions: np.ndarray, count: int, key: hashing.Key) -> tuple[np.ndarray, np.ndarray]:
        """Which of `count` groups has each position, and how many earlier ones that group had."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        return self.fitted(stream)(positions)

    def fitted(self, stream: Stream) -> Fitted:
        return functools.partial(self._draw, self.groups(stream.source), stream.seed)

    def _draw(self, groups: Groups, seed: int, positions: np.ndarray) -> Drawn:
        key = hashing.named_key(f"order/{type(self).__name__}/{seed}")
        group, turn = self.turns(positions, len(groups.sizes), key)
        passes, indices = np.divmod(turn, sizes := groups.sizes[group])
        own_key = hashing.fold_wide(hashing.fold(key, group.astype(np.uint32)), passes)
        places = groups.sizes.cumsum()[group] - sizes + permute(indices, sizes, own_key)
        return places if groups.members is None else groups.members[places], passes


class balanced(_InTurns):
    """Draws every value of a field equally often. Examples with no label are left out.

    That is the label -1, unless the only other is 1.
    """

    field: str = "label"

    def check(self) -> None:
        if not isinstance(self.field, str):
            raise ValueError(f'balanced takes the name of a field, such as "label", not {self.field!r:.100}.')

    def groups(self, source: Examples) -> Groups:
        values = one_value_each(column := np.asarray(source.column(self.field)))
        if values is None or (values.dtype.kind == "f" and (values % 1).any()):
            has = f"the shape {column.shape[1:]}" if values is None else "fractions or NaN"
            raise ValueError(
                f"balanced needs one class an example, but {self.field!r} has {has}. Work out a weight for "
                "each example, and use weighted."
            )
        members = np.argsort(values, kind="stable").astype(np.int32)
        if self.field == "label" and values.dtype.kind in "if" and not is_plus_or_minus_one(values):
            members = members[values[members] != NO_LABEL]
        if len(members) < len(values):
            _log.warning("balanced never draws the %d example(s) with no label.", len(values) - len(members))
        return Groups(np.unique(values[members], return_counts=True)[1], members)

    def turns(self, positions: np.ndarray, count: int, key: hashing.Key) -> tuple[np.ndarray, np.ndarray]:
        rounds, places = np.divmod(positions, count)
        return permute(places, count, hashing.fold_wide(key, rounds)), rounds


class mixture(_InTurns):
    """Draws from the parts of a `concat` in proportion to `shares`, in every batch."""

    shares: Sequence[float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shares", checked_weights("shares", self.shares).tolist())
        super().__post_init__()

    def groups(self, source: Examples) -> Groups:
        return _parts(
            source, "mixture", np.array(self.shares) > 0, f"{len(self.shares)} share(s)", "each part"
        )

    def turns(self, positions: np.ndarray, count: int, key: hashing.Key) -> tuple[np.ndarray, np.ndarray]:
        """Halves the parts again and again, and deals turns to the halves as evenly as can be."""
        parts, turns = np.zeros_like(positions), positions.copy()
        spans = [(0, count)]
        for low, high in spans:
            if high - low == 1 or not (total := sum(map(Fraction, self.shares[low:high]))):
                continue
            middle, own = (low + high) // 2, np.flatnonzero(parts == low)
            share = Fraction(sum(map(Fraction, self.shares[low:middle])), total)
            before, after = (_dealt(turns[own] + more, share) for more in (0, 1))
            parts[own] = np.where(after > before, low, middle)
            turns[own] = np.where(after > before, before, turns[own] - before)
            spans += [(low, middle), (middle, high)]
        return parts, turns


class staged(_InTurns):
    """A curriculum: `lengths[0]` draws from the first part of a `concat`, then the next part's, and so on.

    The last part has no length, as it goes on for ever.
    """

    lengths: Sequence[int]

    def __post_init__(self) -> None:
        if np.ndim(self.lengths) != 1:
            raise ValueError(f"staged takes a list of lengths, such as [50_000], not {self.lengths!r:.100}.")
        object.__setattr__(self, "lengths", [whole_number("A length", each) for each in self.lengths])
        super().__post_init__()

    def groups(self, source: Examples) -> Groups:
        is_drawn, given = np.array([*self.lengths, 1]) > 0, f"{len(self.lengths)} length(s)"
        return _parts(source, "staged", is_drawn, given, "each part but the last")

    def turns(self, positions: np.ndarray, count: int, key: hashing.Key) -> tuple[np.ndarray, np.ndarray]:
        starts = np.cumsum([0, *self.lengths])
        parts = np.searchsorted(starts, positions, side="right") - 1
        return parts, positions - starts[parts]


def _parts(source: Examples, order: str, is_drawn: np.ndarray, given: str, wanted: str) -> Groups:
    if source.part_sizes:
        groups = Groups(np.array(source.part_sizes))
    elif PART in source.info.fields:
        if (parts := source.column(PART)).dtype.kind not in "iu" or parts.ndim > 1 or parts.min() < 0:
            raise ValueError(f"{order} needs the field {PART!r} to number the parts from 0, as concat does.")
        sizes = np.bincount(parts, minlength=len(is_drawn))
        groups = Groups(sizes, np.argsort(parts, kind="stable").astype(np.int32))
    else:
        raise ValueError(f"{order} needs a source with parts. Join your sources with concat(a, b).")
    if len(groups.sizes) != len(is_drawn):
        raise ValueError(
            f"{order} has {given}, but the source has {len(groups.sizes)} part(s). Give one for {wanted}."
        )
    for part in np.flatnonzero((groups.sizes == 0) & is_drawn):
        raise ValueError(
            f"The source has no example of part {part}, as it was sliced after concat, perhaps by a "
            "recipe. Split each part first, and then concat: one for train, and one for test."
        )
    return groups


def _dealt(turns: np.ndarray, share: Fraction) -> np.ndarray:
    """`turns * share`, rounded, with no overflow."""
    top, bottom = share.limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
    return turns // bottom * top + (turns % bottom * top + bottom // 2) // bottom

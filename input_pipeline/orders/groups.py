"""Orders that take turns among groups of examples, and go through each group before repeating any of it."""

import abc
import functools
import itertools
import logging
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from input_pipeline import hashing
from input_pipeline.orders.order import Drawn, Examples, Fitted, Order, Stream, fold_wide, low_words, permute
from input_pipeline.orders.weights import checked_weights
from input_pipeline.orders.wide import take
from input_pipeline.schema import NO_LABEL, PART, is_plus_or_minus_one, one_value_each, whole_number

_LARGEST_DENOMINATOR = 2**30
_NEVER = 2**63 - 1  # This fits an int64, and no stream reaches it.

_log = logging.getLogger(__name__)


class Groups(NamedTuple):
    """A division of a source's examples into groups.

    Attributes:
        sizes: The number of examples in each group.
        members: The ids, group by group, or None if the source already has them in that order.
    """

    sizes: np.ndarray
    members: np.ndarray | None = None


class _GroupOrder(Order):
    """Gives each position to a group. Each group goes through its examples in permutations of its own."""

    @abc.abstractmethod
    def _groups(self, source: Examples) -> Groups:
        """Divides the source into groups, or raises ValueError if this order does not fit it."""

    @abc.abstractmethod
    def _turns(self, positions: np.ndarray, count: int, key: hashing.Key) -> tuple[np.ndarray, np.ndarray]:
        """Returns which of `count` groups gets each position, and how many earlier positions it got."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        return self.fitted(stream)(positions)

    def fitted(self, stream: Stream) -> Fitted:
        groups = self._groups(stream.source)
        draw = functools.partial(self._draw, stream.seed, int(groups.sizes.sum()))
        # An empty group never gets a turn, but a device takes only divisors that cannot be 0.
        return Partial(
            draw, groups.sizes.cumsum() - groups.sizes, np.maximum(groups.sizes, 1), groups.members
        )

    def _draw(
        self,
        seed: int,
        total: int,
        starts: np.ndarray,
        sizes: np.ndarray,
        members: np.ndarray | None,
        positions: np.ndarray,
    ) -> Drawn:
        key = hashing.named_key(f"order/{type(self).__name__}/{seed}")
        group, turn = self._turns(positions, len(sizes), key)
        passes, indices = np.divmod(turn, sizes[group])
        pass_key = fold_wide(hashing.fold(key, low_words(group)), passes)
        places = starts[group] + permute(indices, sizes[group], pass_key)
        places = np.minimum(places, total - 1)  # No value changes, but Wide learns this bound.
        return places if members is None else members[places], passes


class balanced(_GroupOrder):
    """Draws every value of a field equally often.

    With `k` classes, the first `k` positions hold one example of each class, and so does every later group of
    `k`. All the examples of a class are drawn before any of them repeats. The order keeps 4 bytes per example
    in memory.

    Examples whose `"label"` is -1 are unlabelled, and are left out with a warning. The exception is a source
    whose only labels are -1 and 1, where both count as classes.

    Args:
        field: The name of a field that holds one class, or a one-hot row, for each example.
    """

    field: str = "label"

    def check(self) -> None:
        if not isinstance(self.field, str):
            raise ValueError(f'balanced takes the name of a field, such as "label", not {self.field!r:.100}.')

    def _groups(self, source: Examples) -> Groups:
        column = np.asarray(source.column(self.field))
        values = one_value_each(column)
        if values is None or (values.dtype.kind == "f" and (values % 1).any()):
            found = f"the shape {column.shape[1:]}" if values is None else "fractions or NaN"
            raise ValueError(
                f"balanced needs one class per example, but {self.field!r} has {found}. Compute a weight for "
                "each example, and use the order weighted instead."
            )
        members = np.argsort(values, kind="stable").astype(np.int32)
        if self.field == "label" and values.dtype.kind in "if" and not is_plus_or_minus_one(values):
            members = members[values[members] != NO_LABEL]
        if not len(members):
            raise ValueError("balanced has no example to draw, because every label is -1. Use another order.")
        if len(members) < len(values):
            _log.warning("balanced never draws the %d example(s) with no label.", len(values) - len(members))
        return Groups(np.unique(values[members], return_counts=True)[1], members)

    def _turns(self, positions: np.ndarray, count: int, key: hashing.Key) -> tuple[np.ndarray, np.ndarray]:
        rounds, places = np.divmod(positions, count)
        return permute(places, count, fold_wide(key, rounds)), rounds


class mixture(_GroupOrder):
    """Draws from the parts of a `concat` in fixed proportions.

    Every batch keeps the proportions: to within one example for two parts, and to within two or three
    examples for more parts. All the examples of a part are drawn before any of them repeats.

    The source may also be a saved copy of a `concat`, or a selection from one. The order then reads the field
    `"part"`, and keeps 4 bytes per example in memory.

    Args:
        shares: A weight for each part. They need not add up to 1.

    Example:
        loader = ip.Loader(ip.concat(first, second), 40, order=ip.orders.mixture([0.7, 0.3]))
    """

    shares: Sequence[float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "shares", checked_weights("shares", self.shares).tolist())
        super().__post_init__()

    def _groups(self, source: Examples) -> Groups:
        is_drawn = [share > 0 for share in self.shares]
        return _concat_parts(source, "mixture", is_drawn, f"{len(self.shares)} share(s)", "each part")

    def _turns(self, positions: np.ndarray, count: int, key: hashing.Key) -> tuple[np.ndarray, np.ndarray]:
        """Halves the list of parts repeatedly, and spreads the turns evenly between the halves."""
        parts, turns = np.zeros_like(positions), positions
        for middles, tops, bottoms in self._halvings:
            share = take(tops, parts), take(bottoms, parts)
            lower_turns = _rounded_product(turns, *share)
            goes_lower = _rounded_product(turns + 1, *share) > lower_turns
            parts = np.where(goes_lower, parts, take(middles, parts))
            turns = np.where(goes_lower, lower_turns, turns - lower_turns)
        return parts, turns

    @functools.cached_property
    def _halvings(self) -> list[np.ndarray]:
        """A table for each round of halving, with a column for the first part of each span of parts.

        A column has the span's middle, and the numerator and denominator of its lower half's share. A span
        that is not halved has the share 1.
        """
        tables, spans = [], [(0, len(self.shares))]
        while spans := [(low, high) for low, high in spans if high - low > 1 and any(self.shares[low:high])]:
            table, halves = np.ones((3, len(self.shares)), np.int64), []
            for low, high in spans:
                middle = (low + high) // 2
                shares = [Fraction(share) for share in self.shares[low:high]]
                lower_share = Fraction(sum(shares[: middle - low]), sum(shares))
                top, bottom = lower_share.limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
                table[:, low] = middle, top, bottom
                halves += [(low, middle), (middle, high)]
            tables.append(table)
            spans = halves
        return tables


def _rounded_product(turns: np.ndarray, top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Returns `turns * top / bottom`, rounded, without overflowing an int64."""
    wholes, rest = np.divmod(turns, bottom)
    return wholes * top + (rest * top + bottom // 2) // bottom


class staged(_GroupOrder):
    """Draws from the parts of a `concat` one after another, as a curriculum.

    All the examples of a part are drawn before any of them repeats. It accepts the same sources as `mixture`.

    Args:
        lengths: The number of examples to draw from each part except the last, which continues forever.

    Example:
        order = ip.orders.staged([400])  # The first ten steps draw from `easy`.
        loader = ip.Loader(ip.concat(easy, hard), 40, order=order)
    """

    lengths: Sequence[int]

    def __post_init__(self) -> None:
        if np.ndim(self.lengths) != 1:
            raise ValueError(f"staged takes a list of lengths, such as [50_000], not {self.lengths!r:.100}.")
        object.__setattr__(self, "lengths", [whole_number("A length", each) for each in self.lengths])
        super().__post_init__()

    def _groups(self, source: Examples) -> Groups:
        is_drawn = [*(length > 0 for length in self.lengths), True]
        given = f"{len(self.lengths)} length(s)"
        return _concat_parts(source, "staged", is_drawn, given, "each part but the last")

    def _turns(self, positions: np.ndarray, count: int, key: hashing.Key) -> tuple[np.ndarray, np.ndarray]:
        starts = np.array([min(start, _NEVER) for start in itertools.accumulate(self.lengths, initial=0)])
        parts = np.searchsorted(starts, positions, side="right") - 1
        parts = np.maximum(parts, 0)  # No value changes, but Wide learns this bound.
        return parts, positions - take(starts, parts)


def _concat_parts(source: Examples, order: str, is_drawn: list[bool], given: str, wanted: str) -> Groups:
    """Returns the parts of a `concat` as groups.

    Args:
        source: A `concat`, or a source that has its "part" field, such as a saved copy or a selection.
        order: The order's name, for errors.
        is_drawn: For each part, whether the order ever draws from it.
        given: What the user gave the order, for errors.
        wanted: Which parts need such a value, for errors.
    """
    if source.part_sizes:
        groups = Groups(np.array(source.part_sizes))
    elif PART in source.info.fields:
        parts = source.column(PART)
        if parts.dtype.kind not in "iu" or parts.ndim > 1 or parts.min() < 0:
            raise ValueError(f"{order} needs the field {PART!r} to number the parts from 0, as concat does.")
        sizes = np.bincount(parts, minlength=len(is_drawn))
        groups = Groups(sizes, np.argsort(parts, kind="stable").astype(np.int32))
    else:
        raise ValueError(f"{order} needs a source with parts. Join your sources with concat(a, b).")
    if len(groups.sizes) != len(is_drawn):
        raise ValueError(
            f"{order} has {given}, but the source has {len(groups.sizes)} part(s). Give one for {wanted}."
        )
    is_missing = (groups.sizes == 0) & is_drawn
    if is_missing.any():
        raise ValueError(
            f"The source has no example of part {is_missing.argmax()}, because it was sliced after concat, "
            "perhaps by a recipe. Split each part first, and then make one concat for train and one for test."
        )
    return groups

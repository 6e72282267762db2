"""What goes into a store: pieces that are made apart from one another, and written in order."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from input_pipeline.base.schema import Range, Role, Rows
from input_pipeline.photos.photo import PHOTO, mean_bytes

NO_STAMP = "saved"  # of an input that may differ from one time to the next, unnoticed


class Chunk(NamedTuple):
    """Consecutive rows. One with a fault only holds a place, so that slices fall where the publisher's do."""

    rows: Rows
    faults: Mapping[int, str] = {}  # by the row's place in this chunk

    @property
    def size(self) -> int:
        return len(next(iter(self.rows.values())))


# It shares nothing with other pieces, and pickles, so any thread or process may run it, or run it again.
Piece = Callable[[], Chunk]


@dataclasses.dataclass(frozen=True)
class Contents:
    """Only a few pieces are held at once, so a store may be larger than memory."""

    pieces: Iterable[Piece]
    size: int
    label_names: Mapping[str, Sequence[str]]
    origin: str
    activity: str = "Preparing"  # the progress bar's title
    # Given every fault at the end, it raises unless those rows may be left out.
    check_faults: Callable[[Mapping[int, str]], None] = lambda _: None
    skipped: Mapping[int, str] = dataclasses.field(default_factory=dict)  # rows known ahead to be left out
    generated: bool = False
    num_classes: int | None = None  # where the classes have no names
    digest: str | None = None  # a copy keeps its source's
    # The mean of its stored photos, where the first piece's are no fair sample.
    bytes_per_photo: float | None = None
    pixel_range: Range | None = None
    roles: Mapping[str, Role] = dataclasses.field(default_factory=dict)  # of other fields than "image"
    label_column: str | None = None
    group: str | None = None
    undigested: Sequence[str] = ()  # fields that may be added or edited without ending saved positions

    def expected_bytes(self, first: Rows) -> int:
        """About what the store will take, judged by its first piece. Text is too small to count."""
        row = 0.0
        for name, rows in first.items():
            if rows.dtype == PHOTO:
                row += (name == "image" and self.bytes_per_photo) or mean_bytes(rows)
            elif rows.dtype.kind not in "OSU":
                row += rows[:1].nbytes
        return round(row * self.size)


@dataclasses.dataclass(frozen=True)
class Input:
    """A store's input: `stamp` is cheap to take and changes when the input does."""

    stamp: str  # or NO_STAMP
    read: Callable[[], Contents]

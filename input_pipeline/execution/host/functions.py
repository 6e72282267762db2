"""The stage that calls a user's NumPy functions."""

from collections.abc import Mapping, Sequence

import numpy as np

from input_pipeline.execution.decoding import Decode
from input_pipeline.execution.fused.stages import WARP_AXES
from input_pipeline.execution.host.stages import HostStage
from input_pipeline.execution.photo_workers import PhotoWorkers
from input_pipeline.images.decode import decode
from input_pipeline.images.photo import PHOTO, Photo, stacked
from input_pipeline.io.resources import decoding_budget
from input_pipeline.schema import (
    Field,
    Kind,
    Rows,
    batch_dtype,
    cast_for_batch,
)
from input_pipeline.sources.fields import as_photo
from input_pipeline.transforms.flow import MisfitError
from input_pipeline.transforms.links import Link

_TURNS_IN_BUDGET = 8


def example_at(rows: Rows, row: int) -> dict[str, np.ndarray]:
    """Returns one example, with its photos decoded."""
    return {
        k: np.array(decode(Photo(*v[row].item()))) if v.dtype == PHOTO else v[row] for k, v in rows.items()
    }


def called(links: Sequence[Link], rows: Rows, row: int, seeds: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """What the functions make of one example. `seeds` has each link's, for all rows."""
    example = example_at(rows, row)
    number = example["id"]
    try:
        for link, own in zip(links, seeds, strict=True):
            example = link.step.on_example(example, own[row])
    except Exception as error:
        error.add_note(f"on example {number}")
        raise
    return {name: values for name, values in example.items() if name != "id"}


def seeds_of(links: Sequence[Link], keys: np.ndarray) -> list[np.ndarray]:
    return [link.rng(keys).seeds() for link in links]


def _fits(values: np.ndarray, dtype: np.dtype) -> bool:
    if "f" in (values.dtype.kind, dtype.kind):
        return values.dtype.kind == dtype.kind
    return values.dtype == dtype or np.array_equal(values.astype(dtype), values)


class CallFunctions(HostStage):
    """`first` is what they made of some example, and sets the fields.

    With `then`, they give photos of any size, which that brings to one.
    """

    slow = True
    advice = (
        "If threads may call your function at once, pass parallel=True. Or use our own steps for its work."
    )

    def __init__(
        self,
        links: Sequence[Link],
        first: Rows,
        roles: Mapping[str, Kind],
        threads: int | None,
        then: Decode | None,
    ) -> None:
        fields = {
            name: Field(values.shape, batch_dtype(name, values.dtype)) for name, values in first.items()
        }
        fields |= {name: field for name, field in then.fields.items() if name in first} if then else {}
        super().__init__(fields | {"id": Field((), np.dtype(np.int32))}, roles, threads)
        self._links, self._then, self._names = links, then, list(first)
        self.name = ", ".join(link.step.kind.removeprefix("user:") for link in links)

    def work(self, workers: PhotoWorkers, rows: Rows, keys: np.ndarray) -> Rows:
        planned, rows = (
            {k: v for k, v in rows.items() if k == WARP_AXES},
            {k: v for k, v in rows.items() if k != WARP_AXES},
        )
        count, seeds = int(np.count_nonzero(rows["id"] >= 0)), seeds_of(self._links, keys)
        out = {
            name: np.empty((count, *self.fields[name].shape), self.fields[name].dtype) for name in self._names
        }
        photos: dict[int, dict[str, Photo]] = {}

        def job(row: int) -> None:
            example, number = called(self._links, rows, row, seeds), rows["id"][row]
            if example.keys() != out.keys():
                raise self._unlike(number, f"the fields {', '.join(example)}", ", ".join(out))
            if self._then:
                photos[row] = {
                    k: as_photo(example.pop(k), v, f"example {number}") for k, v in self._roles.items()
                }
            for name, values in example.items():
                if values.shape != (first := out[name]).shape[1:] or not _fits(values, first.dtype):
                    found = f"{name!r} as {values.dtype} of shape {values.shape}"
                    raise self._unlike(number, found, f"{first.dtype} of shape {first.shape[1:]}")
                first[row] = cast_for_batch(name, values, first.dtype)

        for turn in self._turns(rows, count):
            workers.in_python(job, turn.tolist())
            if self._then:
                whole = {
                    name: stacked(photos[row].pop(name) for row in turn.tolist()) for name in self._roles
                }
                for name, values in self._then.work(workers, whole, keys[turn]).items():
                    out[name][turn] = values
        return {**out, **planned, "id": rows["id"]}

    def _turns(self, rows: Rows, count: int) -> list[np.ndarray]:
        """Whole photos are held until they are cropped, so only a few are made at a time."""
        if not (self._then and count):
            return [np.arange(count)] if count else []
        held = np.cumsum(3 * rows["image"]["height"].astype(np.int64) * rows["image"]["width"])
        return np.split(
            np.arange(count), np.flatnonzero(np.diff(held * _TURNS_IN_BUDGET // decoding_budget())) + 1
        )

    def _unlike(self, number: int, found: str, first: str) -> MisfitError:
        return MisfitError(
            f"For example {number}, {self.name} gave {found}, but at first it gave {first}. Make every "
            "example alike. Only whole photos may differ in size, and then a crop or a resize must follow "
            "at once, not in views."
        )

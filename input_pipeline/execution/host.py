"""The host executor: a list of operations that turn ids into this process's rows, as NumPy arrays.

Operations work on whole batches, or on several at once, so a source of arrays runs no Python per example.
Only `as_source` objects, NumPy functions, tokenizers and images that a library must decode need that.
"""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from input_pipeline.execution.device import on_host_cpu
from input_pipeline.images.decode import decode
from input_pipeline.images.photo import PHOTO, LocatedPhotos, Photo, stacked
from input_pipeline.io.resources import Buffers
from input_pipeline.native.binding import Job, Workers, has_contiguous_rows
from input_pipeline.schema import (
    ANY_LABEL_MAP,
    ANY_PHOTO,
    KINDS,
    ClassLabelField,
    Field,
    PerBoxField,
    Picked,
    Rows,
    cast_for_batch,
    is_numeric,
)
from input_pipeline.sources.classes import LabelEncoder
from input_pipeline.sources.fields import as_photo
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Link, run_links, stack_views
from input_pipeline.transforms.boxes import follow
from input_pipeline.transforms.edits import box_moves, moves_for
from input_pipeline.transforms.functions import holds_numbers
from input_pipeline.transforms.rng import blank_keys
from input_pipeline.transforms.state import BoxFields, ChainError, ChainState, SpatialField

Fields = Mapping[str, Field]
Watch = Callable[[str, Callable[[], Any]], Any]  # Calls a named part of making a batch, and may time it.

_STACK_PREFIX = "<stack of "


class Operation(abc.ABC):
    """One thing that the host does to some rows. Any thread may call it, with the rows of several steps.

    Attributes:
        name: What `bench` calls it.
        advice: What `bench` says if it is the slowest.
        row_bytes: The size of the arrays that it makes, for each example.
        is_slow: Whether it takes so long that steps are better fetched one at a time.
        is_in_place: Whether it changes the arrays that it is given.
        mixes_rows: Whether it needs all the rows of one step's batch, and no others.
        takes_picked: Whether it can read "image" as `Picked` or `LocatedPhotos`, which saves a copy.
    """

    name: str
    advice = "It is compiled already. Use smaller images, or more cores."
    row_bytes = 0
    is_slow = is_in_place = mixes_rows = takes_picked = False

    @property
    def picked_fields(self) -> Sequence[str]:
        """The fields that reading may leave where they lie, if this operation comes first."""
        return ("image",) if self.takes_picked else ()

    @abc.abstractmethod
    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows: ...

    def precompute(self, ids: np.ndarray, keys: np.ndarray) -> Rows:
        """Returns what can be worked out before reading, where that is cheaper for thousands of rows at once.

        It is called only for the first operation after reading, which then finds the result among its rows.
        """
        return {}

    def remark(self) -> str:
        """Returns what `bench` should say about the calls so far."""
        return ""


@dataclasses.dataclass(frozen=True)
class HostExecutor:
    """Runs the operations in order.

    Attributes:
        head: The operations that every platform runs, starting with reading. They never see padding.
        fields: The fields that those give.
        is_padded: Whether ids may be -1, so that the rows are then padded and get a "mask".
        tail: The operations that replace `jit` where the batch stays on one CPU device.
        precompute: Adds to the sampler's rows what an operation works out ahead.
        is_whole_chain: Whether the operations leave nothing for the devices to do.
    """

    head: Sequence[Operation]
    fields: Fields
    is_padded: bool
    tail: Sequence[Operation]
    precompute: Callable[[Rows, np.ndarray], Rows]
    is_whole_chain: bool

    @property
    def operations(self) -> list[Operation]:
        return [*self.head, *self.tail]

    def __call__(self, planned: Rows, keys: np.ndarray, workers: Workers, watch: Watch | None = None) -> Rows:
        """Makes the rows for the sampler's ids."""
        ids = planned["id"]
        count = len(ids) if ids[-1] >= 0 else np.count_nonzero(ids >= 0)  # Padding only ever comes last.
        if count:
            real = {name: values[:count] for name, values in planned.items()}
            rows = run_all(self.head, real, keys[:count], workers, watch)
        else:
            rows = {name: np.empty((0, *field.shape), field.dtype) for name, field in self.fields.items()}
        # Text stays behind. What was precomputed is still there if it is for the tail.
        precomputed = {name: planned[name] for name in rows.keys() - self.fields.keys()}
        rows = {name: rows[name] for name, field in self.fields.items() if is_numeric(field.dtype)}
        if self.is_padded:
            rows = pad_rows(rows, self.fields, len(ids)) | {"id": ids, "mask": ids >= 0}
        return run_all(self.tail, rows | precomputed, keys, workers, watch)


def run_all(
    operations: Sequence[Operation],
    rows: Rows,
    keys: np.ndarray,
    workers: Workers,
    watch: Watch | None = None,
) -> Rows:
    """Runs the operations in order."""
    for operation in operations:
        run = functools.partial(operation, rows, keys, workers)
        rows = watch(operation.name, run) if watch else run()
    return rows


def run_on_one_example(operations: Sequence[Operation], rows: Rows) -> Rows:
    """Runs the operations on a single row, outside any loader, where its random draws do not matter."""
    with contextlib.closing(Workers(1)) as workers:
        return run_all(operations, rows, blank_keys(), workers)


def pad_rows(rows: Mapping[str, Any], fields: Fields, count: int) -> Rows:
    """Lengthens each field to `count` rows, which hold its kind's padding."""
    if len(rows["id"]) == count:
        return dict(rows)
    padded = {}
    for name, values in rows.items():
        real = values.array[values.rows] if isinstance(values, Picked) else values
        padding = fields[name].padding if fields[name].holds_padding else 0
        padded[name] = np.full((count, *real.shape[1:]), padding, real.dtype)
        padded[name][: len(real)] = real
    return padded


def bytes_in(fields: Fields) -> int:
    """Returns the size of one example's arrays. Encoded fields are not counted."""
    return sum(field.nbytes for field in fields.values() if not field.is_encoded)


def fill_bytes(field: Field) -> np.ndarray:
    """Returns the bytes of one pixel in a gap, as the kernels take it."""
    return np.full(field.shape[2:] or 1, field.padding, field.dtype).view(np.uint8)


def fields_in_batch(source: Source, texts: Collection[str] = ()) -> dict[str, Field]:
    """Returns the fields that `Read` gives for a source. Of its text, those are only the fields `texts`."""
    fields, info = {}, source.info
    for name, field in info.fields.items():
        if field.is_encoded:
            fields[name] = field
        elif isinstance(field, PerBoxField):
            slots = max(1, *source.bounds(name) or ())
            fields[name] = field.in_batch(name)._replace(shape=(slots, *field.shape[1:]))
        elif field.is_spatial and info.encoded:
            fields[name] = ANY_PHOTO if field.is_interpolated else ANY_LABEL_MAP
        elif name in texts or is_numeric(field.in_batch(name).dtype):
            fields[name] = field.in_batch(name)
    return fields


class Read(Operation):
    """Reads the fields, in their batch's dtypes. Photos stay encoded, and string labels become numbers.

    Args:
        source: The examples.
        fields: The fields to read, from `fields_in_batch`.
        check_labels: Checks the labels of a user's object, which could not be checked ahead.
        picked: The fields that may be left where they lie, as `Picked` or `LocatedPhotos`.
    """

    name = "read"
    advice = "Put the cache on a faster disk. For as_source, raise num_threads or use source.save."

    def __init__(
        self,
        source: Source,
        fields: Fields,
        check_labels: Callable[[np.ndarray], None] | None = None,
        picked: Collection[str] = (),
    ) -> None:
        self._source, self._fields, self._check_labels, self._picked = source, fields, check_labels, picked
        label = source.info.fields.get("label")
        has_string_labels = isinstance(label, ClassLabelField) and not is_numeric(label.dtype)
        self._numbering = LabelEncoder(source.info.label_names["label"]) if has_string_labels else None
        self.row_bytes, self.is_slow = bytes_in(fields), source.info.is_user_object

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        return self.fields_of(rows["id"]) | rows

    def fields_of(self, ids: np.ndarray) -> Rows:
        """Returns the fields of these examples."""
        found = self._source.read(ids, list(self._fields), self._picked)
        if self._numbering:
            found["label"] = self._numbering(found["label"])
        for name, field in self._fields.items():
            values = found[name]
            if (
                isinstance(values, Picked | LocatedPhotos | list)
                or values.dtype == PHOTO
                or not is_numeric(field.dtype)
            ):
                continue
            if field.is_encoded:
                found[name] = stacked(
                    _encoded(name, value, field, n) for value, n in zip(values, ids, strict=True)
                )
            elif isinstance(field, PerBoxField):
                found[name] = _in_slots(name, values, field)
            else:
                found[name] = cast_for_batch(name, values, field.dtype).reshape(len(values), *field.shape)
        if self._check_labels:
            self._check_labels(found["label"])
        return found


def _in_slots(name: str, lists: np.ndarray, field: Field) -> np.ndarray:
    """Stacks each example's values for its boxes, and pads them to the field's number of slots."""
    slots = np.full((len(lists), *field.shape), field.padding, field.dtype)
    is_used = np.arange(field.shape[0]) < np.fromiter(map(len, lists), int, len(lists))[:, None]
    slots[is_used] = cast_for_batch(name, np.concatenate(lists.tolist()), field.dtype)
    return slots


def _encoded(name: str, array: np.ndarray, field: Field, example_id: int) -> Photo:
    return as_photo(array, KINDS[str(field.role)], f"example {example_id}", name)


class EditImages(Operation):
    """Applies edits to uint8 images, and their moves to the other spatial fields and to the boxes."""

    name, is_in_place = "augment", True

    def __init__(
        self, links: Sequence[Link], spatial: Sequence[SpatialField], boxes: BoxFields | None, fields: Fields
    ) -> None:
        self._links, self._spatial, self._boxes, self._fields = links, spatial, boxes, fields

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        rows, shape = dict(rows), rows["image"].shape
        edits = np.concatenate(
            [link.step.edits(shape, link.rng(keys)) for link in self._links], axis=1, dtype=np.float32
        )
        for field in self._spatial:
            values = rows[field.name]
            if not (values.flags.writeable and has_contiguous_rows(values)):
                values = rows[field.name] = values.copy()
            table = edits if field.name == "image" else moves_for(field, values.dtype, edits)
            kernel = "edit_image" if field.kind.is_interpolated else "edit_label_map"
            fill = fill_bytes(self._fields[field.name]._replace(shape=values.shape[1:]))
            workers.run(Job(kernel, values, *values.shape[1:3], fill, table), len(values))
        if self._boxes:
            rows |= follow(rows, self._boxes, box_moves(edits, *shape[1:3]))
        if self._fields["image"].shape[2] < shape[3]:  # `grayscale` has left the gray in every channel.
            rows["image"] = rows["image"][..., :1].copy()
        return rows


class ApplyInNumpy(Operation):
    """Runs a step whose own `apply` takes NumPy arrays."""

    advice = "Use larger batches."

    def __init__(self, link: Link, made: Fields) -> None:
        self._link, self.name, self.row_bytes = link, link.step.kind, bytes_in(made)

    @property
    def picked_fields(self) -> Sequence[str]:
        return self._link.step.picked_fields

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        return self._link.step.apply(rows, self._link.rng(keys))


class Mixup(Operation):
    """Blends float32 images and labels in place, in whole batches that have no padding."""

    name, is_in_place = "mixup", True

    def __init__(self, link: Link, batch_size: int) -> None:
        self._link, self._batch_size = link, batch_size

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        rows = dict(rows)
        kept = self._link.step.shares_kept(self._link.rng(keys)).ravel()
        for name in ("image", "label"):
            rows[name] = np.require(rows[name], requirements=("C", "W"))
            Job("mixup", self._batch_size, rows[name], kept).run()
        return rows


class RunInJax(Operation):
    """Runs steps that have no kernel under `jit` on the host's CPU, because a `map_numpy` comes after them.

    Args:
        links: The steps.
        fields: The fields that they take.
        made: The fields that they give.
        state: What is known before them.
        batch_size: The size of the global batch.
        is_padded: Whether the steps should see a "mask", as they would on a device.
    """

    is_slow = True
    advice = "Put map_numpy before this step, so that the step can run on the devices."

    def __init__(
        self,
        links: Sequence[Link],
        fields: Fields,
        made: Fields,
        state: ChainState,
        batch_size: int,
        is_padded: bool,
    ) -> None:
        def run(batch: Any, keys: Any) -> Any:
            return run_links(links, batch, keys, ChainState.start(batch, meaning))

        meaning = state.meaning
        self._run = jax.jit(run)
        self._fields, self._batch_size, self._is_padded = fields, batch_size, is_padded
        self.name = ", ".join(link.step.kind.removeprefix("user:") for link in links)
        self.row_bytes, self.mixes_rows = bytes_in(made), any(link.step.mixes_rows for link in links)

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        count = len(keys)
        # Padding to a power of two limits how many shapes are compiled.
        size = self._batch_size if self.mixes_rows else min(1 << (count - 1).bit_length(), self._batch_size)
        text = {name: rows[name] for name, field in self._fields.items() if not is_numeric(field.dtype)}
        batch = pad_rows({name: rows[name] for name in self._fields.keys() - text.keys()}, self._fields, size)
        if self._is_padded:
            batch["mask"] = np.arange(size) < count
        with on_host_cpu():
            made = self._run(batch, np.pad(keys, [(0, size - count), (0, 0)]))
        return text | {name: np.array(values)[:count] for name, values in made.items() if name != "mask"}


class CallFunctions(Operation):
    """Calls a user's NumPy functions on each example.

    `fields` are those that they gave for a first example. An encoded one may have any size.
    """

    is_slow = True
    advice = (
        "If threads may call your function at once, pass parallel=True. Or use our own steps for its work."
    )

    def __init__(self, links: Sequence[Link], fields: Fields) -> None:
        self._links = links
        self._fields = {name: field for name, field in fields.items() if name != "id"}
        self.name, self.row_bytes = ", ".join(link.step.function_name for link in links), bytes_in(fields)

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        seeds = [link.rng(keys).seeds() for link in self._links]
        out = {
            name: np.empty(len(keys), PHOTO)
            if field.is_encoded
            else np.empty((len(keys), *field.shape), field.dtype)
            for name, field in self._fields.items()
        }

        def make_example(row: int) -> None:
            example, example_id = example_at(rows, row), rows["id"][row]
            for link, own_seeds in zip(self._links, seeds, strict=True):
                example = call_function(link, example, own_seeds[row])
            del example["id"]
            if example.keys() != out.keys():
                raise self._unlike_first(example_id, f"the fields {', '.join(example)}", ", ".join(out))
            for name, value in example.items():
                out[name][row] = self._checked(name, value, example_id)

        workers.run_python(make_example, range(len(keys)))
        return out | {"id": rows["id"]}

    def _checked(self, name: str, value: Any, example_id: int) -> Any:
        field = self._fields[name]
        if not is_numeric(field.dtype):
            return value
        array = np.asarray(value)
        if field.is_encoded:
            return _encoded(name, array, field, example_id)
        if array.shape != field.shape:
            raise self._unlike_first(example_id, f"{name!r} the shape {array.shape}", f"it {field.shape}")
        if array.dtype.itemsize > field.dtype.itemsize == 4 and array.dtype.kind == field.dtype.kind:
            return cast_for_batch(name, array, field.dtype)
        if not _fits(array, field.dtype):
            raise self._unlike_first(example_id, f"{name!r} as {array.dtype}", str(field.dtype))
        return array

    def _unlike_first(self, example_id: int, found: str, first: str) -> ChainError:
        return ChainError(
            f"For example {example_id}, {self.name} gave {found}, but at first it gave {first}. Make every "
            "example alike. Only whole photos may differ in size, and then a crop or a resize must follow "
            "at once, not in views."
        )


def example_at(rows: Rows, row: int) -> dict[str, Any]:
    """Returns a copy of one example that a user's function may change, with its photos decoded."""
    example = {}
    for name, values in rows.items():
        value = decode(Photo(*values[row].item())) if values.dtype == PHOTO else values[row]
        if holds_numbers(value):
            example[name] = value.copy()
        else:
            example[name] = bytes(value) if isinstance(value, memoryview) else value
    return example


def call_function(link: Link, example: dict[str, Any], seed: np.ndarray) -> dict[str, Any]:
    """Applies a `map_numpy` to one example, and names the example in any error."""
    try:
        return link.step.on_example(example, seed)
    except Exception as error:
        error.add_note(f"on example {example['id']}")
        raise


def _fits(values: np.ndarray, dtype: np.dtype) -> bool:
    """Returns whether the values can be stored as `dtype` without changing their meaning."""
    if values.dtype == dtype:
        return True
    if values.dtype.kind in "iub" and dtype.kind in "iub":
        return np.array_equal(values.astype(dtype), values)
    return values.dtype.kind == dtype.kind


class _Nested(Operation, abc.ABC):
    """An operation that runs lists of other operations."""

    def __init__(self, inner: Sequence[Operation], made: Fields) -> None:
        self._inner = inner
        self.row_bytes = bytes_in(made) + sum(operation.row_bytes for operation in inner)
        self.is_slow = any(operation.is_slow for operation in inner)
        self.mixes_rows = any(operation.mixes_rows for operation in inner)

    def remark(self) -> str:
        return " ".join(filter(None, (operation.remark() for operation in self._inner)))


class Choose(_Nested):
    """Takes each example through the operations of the branch that it drew."""

    def __init__(self, link: Link, branches: Sequence[Sequence[Operation]], fields: Fields) -> None:
        super().__init__([operation for branch in branches for operation in branch], fields)
        self._link, self._branches, self._fields, self.name = link, branches, fields, link.step.kind

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        drawn = self._link.step.draw_branch(self._link.rng(keys))
        out = {
            name: np.empty((len(keys), *field.shape), field.dtype if is_numeric(field.dtype) else object)
            for name, field in self._fields.items()
        }
        for number, branch in enumerate(self._branches):
            is_chosen = drawn == number
            if not is_chosen.any():
                continue
            is_needed = is_chosen | any(operation.mixes_rows for operation in branch)
            made = run_all(
                branch, {name: values[is_needed] for name, values in rows.items()}, keys[is_needed], workers
            )
            for name, values in out.items():
                values[is_chosen] = made[name][is_chosen[is_needed]]
        return out


class MakeViews(_Nested):
    """Runs each view's operations, and stacks the results.

    Args:
        views: For each kind of view, the operations of each view by its scope.
        spatial: The names of the fields that each view has its own copy of.
        shared: The names of the other fields.
        made: The fields of the stacked views.
    """

    name = "views"

    def __init__(
        self,
        views: Mapping[str, Mapping[str, Sequence[Operation]]],
        spatial: Collection[str],
        shared: Collection[str],
        made: Fields,
    ) -> None:
        super().__init__([each for kind in views.values() for view in kind.values() for each in view], made)
        self._views, self._spatial, self._shared = views, spatial, shared
        self._buffers = {name: Buffers() for name in views}

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        after = {name: rows[name] for name in self._shared}
        for name, views in self._views.items():
            results = []
            for scope, operations in views.items():
                view = view_input(rows, scope, self._spatial, self._shared)
                if operations and operations[0].is_in_place:
                    view |= {
                        field: rows[field].copy() for field in self._spatial if scope + field not in rows
                    }
                results.append(run_all(operations, view, keys, workers))
            images = [view.pop("image") for view in results]
            shape, dtype = (len(keys), len(images), *images[0].shape[1:]), images[0].dtype
            stack = rows.get(stack_name(name))
            if stack is None or (stack.shape, stack.dtype) != (shape, dtype):
                stack = self._buffers[name].take(shape, dtype)
            for number, image in enumerate(images):
                stack[:, number] = image  # NumPy skips this for a view that is still where it was decoded.
            after[name] = stack
            after |= stack_views(name, results, self._shared, np.stack)
        return after


def stack_name(views: str) -> str:
    """Returns the name under which rows carry the array that photos were decoded into for some views."""
    return f"{_STACK_PREFIX}{views}>"


def view_input(rows: Rows, scope: str, spatial: Collection[str], shared: Collection[str]) -> Rows:
    """Returns the rows that a view starts from. Photos have been decoded for it already, under its scope."""
    own = {name: rows[scope + name] if scope + name in rows else rows[name] for name in spatial}
    return own | {name: rows[name] for name in shared}


class InTurns(_Nested):
    """Runs operations on a few rows at a time, so that a batch's whole images are never all in memory.

    Args:
        operations: The last of them makes the images small.
        turn_starts: Returns where each turn but the first starts, given the rows and how many batches are
            being made at once.
    """

    def __init__(
        self, operations: Sequence[Operation], turn_starts: Callable[[Rows, int], Sequence[int]]
    ) -> None:
        super().__init__(operations, {})
        self._turn_starts, self.is_slow, self.row_bytes = turn_starts, True, operations[-1].row_bytes
        self.name, self.advice = ", ".join(operation.name for operation in operations), operations[0].advice

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        starts = [0, *self._turn_starts(rows, workers.batches)]
        parts = [
            run_all(self._inner, {name: values[turn] for name, values in rows.items()}, keys[turn], workers)
            for turn in map(slice, starts, [*starts[1:], None])
        ]
        if len(parts) == 1:
            return parts[0]
        names = [name for name in parts[0] if not name.startswith(_STACK_PREFIX)]  # Its views are there too.
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

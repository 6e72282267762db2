"""Runs a user's function over a source once, and writes what it returns as a store. This is `Source.map`.

The store's writer asks for one batch's rows at a time. With several processes, only process 0 writes. It
announces each step that it needs, all of them run the function on that global batch, and the result is
gathered over the devices. So the store's files do not depend on the number of processes.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from input_pipeline.execution.device import Placement
from input_pipeline.execution.host import Read, fields_in_batch
from input_pipeline.hashing import digest_of
from input_pipeline.io import paths
from input_pipeline.io.paths import AnyPath, PathOrAddress
from input_pipeline.io.resources import ranges
from input_pipeline.loading import processes
from input_pipeline.loading.export import to_numpy
from input_pipeline.loading.fingerprint import fingerprint
from input_pipeline.loading.iterator import BatchIterator
from input_pipeline.loading.loader import EvalBatches, eval_batches
from input_pipeline.schema import (
    BOX_LABELS,
    BOXES,
    DataError,
    Field,
    ImageField,
    Info,
    PerBoxField,
    Rows,
    TextListField,
    fields_of,
    is_numeric,
    unknown_name,
)
from input_pipeline.sources.arrays import source_of_manifest, stored_source
from input_pipeline.sources.derived import check_field_names, columns_digest
from input_pipeline.sources.fields import standard_fields
from input_pipeline.sources.source import Source
from input_pipeline.store.columns import release_mapped_pages
from input_pipeline.store.copying import SERIAL, copy_of
from input_pipeline.store.format import MANIFEST
from input_pipeline.store.shards import Chunk, Contents, Input, Piece, unstorable_error
from input_pipeline.store.staging import STAGING, ShardRecord, StagingDir, hash_of_rows
from input_pipeline.store.writing import Transaction, Writers, description_of
from input_pipeline.transforms.base import Batch, steps_within

Function = Callable[[Batch], Mapping[str, Any]]

_ROWS_PER_READ, _BYTES_PER_READ = 4096, 4 << 20
_SMALL_ROW_BYTES = 256
_RESERVED_FIELDS = {"id", "mask"}

_log = logging.getLogger(__name__)


def map_source(
    source: Source,
    function: Function,
    path: PathOrAddress,
    keep: str | Iterable[str],
    batch_size: int,
    **options: Any,
) -> Source:
    """Implements `Source.map`. The options are those of `eval_batches`."""
    with processes.failing_together():
        if not callable(function):
            raise ValueError(
                f"map takes a function and then a folder, as in source.map(fn, 'features'), not {function!r}."
            )
        folder = paths.as_path(path)
        _check_is_another_folder(source, folder)
        kept = _kept_fields(source.info, keep)
        batches = eval_batches(source, batch_size, **options)
        _check_processes_agree(batches, kept, folder)
        _warn_if_random(batches)
        with contextlib.closing(_Launcher(function, batches)) as launcher:
            if jax.process_index() == 0:
                _write(folder, _Rows(launcher, kept))
                processes.gather({"is_done": True})
            else:
                _follow(folder, launcher)
        if isinstance(folder, Path):
            return stored_source(folder)
        return source_of_manifest(folder, paths.read_file(folder / MANIFEST) or b"")


def _check_is_another_folder(source: Source, folder: AnyPath) -> None:
    origins = {origin for ids in _id_chunks(len(source), _ROWS_PER_READ) for origin, _ in source.origins(ids)}
    resolved = {origin.resolve() if isinstance(origin, Path) else origin for origin in origins}
    if folder in resolved or paths.local_folder(folder).resolve() in resolved:
        raise ValueError(
            f"{folder} is the store that this source reads, so map would replace it. Choose another folder."
        )


def _id_chunks(size: int, step: int) -> Iterator[np.ndarray]:
    return (np.arange(rows.start, rows.stop) for rows in ranges(size, step))


def _kept_fields(info: Info, keep: str | Iterable[str]) -> dict[str, Field]:
    names = [keep] if isinstance(keep, str) else list(keep)
    for name in names:
        if name not in info.fields:
            raise unknown_name("field to keep:", name, info.fields)
        if info.fields[name].is_encoded and "image" not in names:
            raise ValueError(
                f"{name!r} is encoded, and is decoded only together with 'image'. Keep 'image' too, or have "
                f"the function return batch[{name!r}]."
            )
    return {name: info.fields[name] for name in names}


def _check_processes_agree(batches: EvalBatches, kept: Iterable[str], folder: AnyPath) -> None:
    if jax.process_count() == 1:
        return
    first, *others = processes.gather(
        {
            "source's digest": batches.source.digest,
            "batch_size": batches.batch_size,
            "seed": batches.seed,
            "transform": [step.kind for step in batches.transform.steps],
            "keep": list(kept),
            "path": str(folder) if paths.is_remote(folder) else "on a disk",  # A disk is checked by a file.
        }
    )
    for index, other in enumerate(others, 1):
        for name, value in other.items():
            if value != first[name]:
                raise ValueError(
                    f"The {name} is {first[name]!r} on process 0 and {value!r} on process {index}. Every "
                    "process must call map with the same whole source and the same arguments."
                )


def _warn_if_random(batches: EvalBatches) -> None:
    """Warns that the store will hold one fixed draw, if a different seed changes the first batch."""
    if not batches.transform.steps:
        return
    reseeded = eval_batches(
        batches.source,
        batches.batch_size,
        transform=batches.transform,
        sharding=batches.sharding,
        seed=batches.seed ^ 1,
    )
    ours, theirs = (hash_of_rows(to_numpy(each.runner().make(0))) for each in (batches, reseeded))
    if ours != theirs and jax.process_index() == 0:
        _log.warning(
            "map's transform is random, so the store holds one draw for each example, that of seed=%d, and "
            "every epoch will see that one. For fresh draws, give the random steps to the Loader instead.",
            batches.seed,
        )


class _FunctionError(Exception):
    """Carries an OSError of the user's function past the writer, which would blame the store for it."""


class _Launcher:
    """Starts the function on any step's batch. Every process must ask for the same steps, in order."""

    def __init__(self, function: Function, batches: EvalBatches) -> None:
        self.function, self.batches = function, batches
        self._placement = Placement(batches.sharding, batches.batch_size)
        self._iterator: BatchIterator | None = None
        self._next_step: int | None = None

    def close(self) -> None:
        if self._iterator:
            self._iterator.close()
        self._iterator = None

    def __call__(self, step: int) -> dict[str, Any]:
        """Returns the function's outputs for the whole batch. The devices may still be computing them."""
        batch = self._batch(step)
        processes.gather()  # No process starts a collective that another, which has failed, would never join.
        try:
            result = self.function(batch)
        except OSError as error:
            raise _FunctionError from error
        if not isinstance(result, Mapping):
            raise ValueError(
                f"map's function must return a dict of arrays, such as {{'features': x}}, not a "
                f"{type(result).__name__}."
            )
        check_field_names(result.keys() - _RESERVED_FIELDS)
        # Every shard and every process must have one order. This is the one that `jit` gives.
        outputs = {name: self._checked(name, result[name]) for name in sorted(result)}
        try:
            forms = processes.gather([(name, values.shape) for name, values in outputs.items()])
        except processes.OtherProcessError as error:
            error.add_note("Restart every process: this one's devices may be waiting for that one's.")
            raise
        if any(form != forms[0] for form in forms):
            raise ValueError(f"map's function must return the same fields on every process, not {forms}.")
        return {name: self._on_every_process(values) for name, values in outputs.items()}

    def _batch(self, step: int) -> Batch:
        """Returns a batch. The later ones are prefetched once the steps are consecutive."""
        is_next, self._next_step = step == self._next_step, step + 1
        # A user's object may not be thread-safe, and this thread reads the kept fields from it.
        if not is_next or self.batches.source.info.is_user_object:
            self.close()
            return self.batches.runner().make(step)
        self._iterator = self._iterator or BatchIterator(self.batches, step, len(self.batches), raw=False)
        return next(self._iterator)

    def _checked(self, name: str, values: Any) -> Any:
        """Returns one output, which has a row for each example of the batch or of this process's share."""
        if isinstance(values, Mapping):
            raise ValueError(f"map's function returned a dict as {name!r}. Give each array its own name.")
        if isinstance(values, list | tuple) and name not in _RESERVED_FIELDS:
            values = standard_fields({name: values})[name]
        elif not isinstance(values, jax.Array):
            values = np.array(values)  # This copies it, because the function may use its memory again.
        shape = values.shape
        is_global = isinstance(values, jax.Array) and not values.is_fully_addressable
        size, share = self.batches.batch_size, len(self._placement.rows)
        if shape[:1] != (size,) and (is_global or shape[:1] != (share,)):
            raise ValueError(
                f"map's function returned {name!r} with the shape {shape} for a batch of {size} rows. Return "
                "one row for each row of the batch, padding included; map drops the padding. To leave out "
                "examples, use filter."
            )
        return values

    def _on_every_process(self, values: Any) -> Any:
        if isinstance(values, jax.Array) and not values.is_fully_addressable:
            if isinstance(values.sharding, NamedSharding):
                return _replicating(values.sharding.update(spec=PartitionSpec()))(values)
            return multihost_utils.process_allgather(values, tiled=True)
        if len(values) == self.batches.batch_size:
            return values
        # These are only this process's rows. They travel as bytes, because JAX would narrow 64-bit numbers.
        own = np.ascontiguousarray(values)
        if not is_numeric(own.dtype):
            shares = processes.gather(list(zip(self._placement.rows.tolist(), own.tolist(), strict=True)))
            return [value for _, value in sorted(dict(itertools.chain(*shares)).items())]
        as_bytes = self._placement.put(own.reshape(len(own), -1).view(np.uint8))
        return jax.device_get(self._on_every_process(as_bytes)).view(own.dtype).reshape(-1, *own.shape[1:])


@functools.cache
def _replicating(sharding: NamedSharding) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=sharding)


def _follow(folder: AnyPath, launcher: _Launcher) -> None:
    """Runs each step that process 0 announces, until that process has written the store."""
    while "is_done" not in (request := processes.gather()[0]):
        if "file" in request:
            processes.gather((folder / STAGING / request["file"]).exists())
        else:
            with _raising_the_functions_error():
                launcher(request["step"])


@contextlib.contextmanager
def _raising_the_functions_error() -> Iterator[None]:
    try:
        yield
    except _FunctionError as error:
        assert error.__cause__
        raise error.__cause__ from None


def _check_disk_is_shared(folder: AnyPath) -> None:
    """Raises ValueError unless every process can see a file that process 0 writes in the folder."""
    if jax.process_count() == 1 or not isinstance(folder, Path):
        return
    file = folder / STAGING / uuid.uuid4().hex
    paths.write_file(file, b"")  # The writer deletes it.
    processes.gather({"file": file.name})
    can_see = processes.gather(value=True)
    if not all(can_see):
        raise ValueError(
            f"Process {can_see.index(False)} cannot see the folder {folder} of process 0, so it could not "
            "read the store. Give every process the same folder on a shared disk, or an address in a bucket."
        )


class _Rows:
    """Makes the new store's rows for any step, on process 0.

    Args:
        launcher: Runs the function.
        kept: The source's fields that are copied.
    """

    def __init__(self, launcher: _Launcher, kept: Mapping[str, Field]) -> None:
        self.function, self.batches, self.kept = launcher.function, launcher.batches, kept
        self.source = self.batches.source
        self._kept_info = dataclasses.replace(self.source.info, fields=kept)
        self._launcher = launcher
        self._started: dict[int, tuple[dict[str, Any], object]] = {}
        self._next_step: int | None = None
        self._first_fields: dict[str, Field] | None = None

    def __call__(self, step: int) -> Chunk:
        # The kept fields of a streamed source stay in memory for as long as `_fetching` does.
        outputs, _fetching = self._started[step] if step in self._started else self._start(step)
        is_next, self._next_step = step == self._next_step, step + 1
        # The devices work on the next batch while this one is written.
        self._started = {step + 1: self._start(step + 1)} if is_next and step + 1 < len(self.batches) else {}
        ids = self._ids(step)
        real = {name: jax.device_get(values)[: len(ids)] for name, values in outputs.items()}
        rows = standard_fields(self._without_repeats(real, ids))
        self._check(rows, ids)
        return Chunk(rows | self._kept_rows(ids))

    def _ids(self, step: int) -> np.ndarray:
        start = step * self.batches.batch_size
        return np.arange(start, min(start + self.batches.batch_size, len(self.source)))

    def _start(self, step: int) -> tuple[dict[str, Any], object]:
        processes.gather({"step": step})
        return self._launcher(step), self.source.fetch_ahead(self._ids(step), list(self.kept))

    def _without_repeats(self, outputs: dict[str, Any], ids: np.ndarray) -> dict[str, Any]:
        """Leaves out what the function has only passed on: "id", "mask" and the fields that are kept."""
        for name, original in {"id": ids, "mask": ids >= 0}.items():
            if name in outputs and not np.array_equal(outputs[name], original):
                raise ValueError(
                    f"map's function returned a {name!r} that is not the batch's, but that name is reserved. "
                    "Rename it, and return the rows in the batch's order."
                )
        is_moved = any(x.is_geometric or x.moves_pixels for x in steps_within(self.batches.transform))
        if is_moved and "image" in outputs and BOXES in self.kept:
            raise ValueError(
                "keep would copy the boxes as they are, but the transform moves the images that map's "
                "function returns. Have the function return the batch's boxes instead."
            )
        for name in outputs.keys() & self.kept.keys():
            if not _is_unchanged(self.source, name, ids, outputs[name]):
                raise ValueError(
                    f"{name!r} is in keep, but map's function also returns it, with other values than the "
                    "source's. Rename the function's, or leave it out of keep."
                )
        return {
            name: values for name, values in outputs.items() if name not in {*_RESERVED_FIELDS, *self.kept}
        }

    def _check(self, rows: Rows, ids: np.ndarray) -> None:
        fields = fields_of(rows)
        if self._first_fields is None:
            if not (fields or self.kept):
                raise ValueError("map's function returned no field to store. Return a dict of arrays.")
            self._first_fields = fields
        if fields != self._first_fields:
            first, now = (_described(each) for each in (self._first_fields, fields))
            raise DataError(
                f"map's function returned {first} for the first batch, but {now} for the batch that starts "
                f"at example {ids[0]:,}. Return the same fields, shapes and dtypes for every batch."
            )
        for name, values in rows.items():
            if values.dtype.kind in "OT" and not isinstance(fields[name], TextListField):
                raise unstorable_error(name, fields[name])
            if jax.dtypes.issubdtype(values.dtype, np.inexact):
                is_finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
                if not is_finite.all():
                    raise DataError(
                        f"map's function gave NaN or infinity in {name!r} for example "
                        f"{ids[is_finite.argmin()]:,}. Compute it in a wider dtype if it overflows, or "
                        "replace such values with jnp.nan_to_num. To copy a field as it is, name it in keep."
                    )

    def _kept_rows(self, ids: np.ndarray) -> Rows:
        if not self.kept:
            return {}
        copied = copy_of(self.source.select(slice(ids[0], ids[-1] + 1)), self._kept_info)
        chunks = [piece().rows for piece in copied.pieces]
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in self.kept}


def _described(fields: Mapping[str, Field]) -> str:
    return ", ".join(f"{name!r} as {field.dtype}{list(field.shape)}" for name, field in fields.items())


def _is_unchanged(source: Source, name: str, ids: np.ndarray, values: Any) -> bool:
    """Returns whether these are the source's own values of a field, as a batch holds them."""
    field = fields_in_batch(source, texts=[name])[name]
    if field.is_encoded or np.shape(values)[1:] != field.shape:
        return False
    original, values = _read_as_in_batch(source, name, field, ids), np.asarray(values)
    are_numbers = is_numeric(original.dtype) and is_numeric(values.dtype)
    return np.array_equal(original, values, equal_nan=are_numbers)


def _read_as_in_batch(source: Source, name: str, field: Field, ids: np.ndarray) -> np.ndarray:
    if name == "label" or isinstance(field, PerBoxField):  # Only these need numbering or padding.
        return Read(source, {name: field}).fields_of(ids)[name]
    values = source.read(ids, [name])[name]
    return values.astype(field.dtype).reshape(-1, *field.shape) if is_numeric(field.dtype) else values


def _write(folder: AnyPath, rows: _Rows) -> None:
    source = rows.source

    def contents() -> Contents:
        _check_disk_is_shared(folder)
        return Contents(
            (functools.partial(rows, step) for step in range(len(rows.batches))),
            len(source),
            {},
            source.info.origin,
            activity="Mapping",
            generated=source.info.generated,
        )

    with _raising_the_functions_error(), Transaction() as transaction:
        writers = Writers(_write_serially, rerun=rows)
        manifest = transaction.stage(folder, source.info.name, Input(_stamp(rows), contents), writers)
        transaction.describe(folder, _inherited(rows, source_of_manifest(folder, manifest)))
        transaction.commit()


def _write_serially(
    staging: StagingDir, pieces: Iterable[tuple[int, Piece]], on_progress: Callable[[int], object]
) -> Iterator[ShardRecord]:
    """Finishes each shard before it runs a piece of the next, which may fail."""
    for _, shard in itertools.groupby(pieces, key=lambda pair: pair[0]):
        yield from SERIAL.write(staging, shard, on_progress)
        release_mapped_pages()  # The rows that have been read are not needed again.


def _stamp(rows: _Rows) -> str:
    """Hashes everything that is known to affect the rows. Shards with a different stamp are not reused."""
    source, batches, info = rows.source, rows.batches, rows.source.info
    small = [k for k, v in info.fields.items() if not v.is_spatial and v.nbytes <= _SMALL_ROW_BYTES]
    columns = "" if info.is_user_object else columns_digest(source, small)
    return digest_of(
        fingerprint((rows.function, batches.transform.steps)),
        [source.digest, source.labels_digest, columns, info.roles, info.pixel_range],
        {name: list(map(str, names)) for name, names in info.label_names.items()},
        [batches.batch_size, batches.seed, list(rows.kept)],
    )


def _inherited(rows: _Rows, new: Source) -> dict[str, Any]:
    """Returns the manifest entries, such as class names and roles, that unchanged fields inherit."""
    source, info = rows.source, rows.source.info

    def is_passed_on(name: str) -> bool:
        row_bytes = max(new.info.fields[name].nbytes, 1)
        step = source.rows_at_once(min(1 + _BYTES_PER_READ // row_bytes, _ROWS_PER_READ))
        chunks = _id_chunks(len(source), step)
        return all(_is_unchanged(source, name, ids, new.read(ids, [name])[name]) for ids in chunks)

    described = {"label", info.group, *info.label_names, *info.kinds}
    if not info.pixel_range:
        described.discard("image")
    candidates = [name for name in new.info.fields if name in described and name in info.fields]
    # Per-box fields that the function returns are padded as in a batch, so they never count as unchanged.
    padded = {name for name in candidates if isinstance(info.fields[name], PerBoxField)}
    same = {name for name in candidates if name in rows.kept or (name not in padded and is_passed_on(name))}
    num_classes = info.num_classes
    if "label" not in same:
        bounds = new.bounds("label") if "label" in new.info.fields else None
        num_classes = bounds[1] + 1 if bounds and bounds[1] >= 0 else None
    has_image = "image" in new.info.fields
    return description_of(
        Contents(
            (),
            len(source),
            {name: names for name, names in info.label_names.items() if name in same},
            info.origin,
            generated=info.generated,
            num_classes=num_classes,
            pixel_range=info.pixel_range if "image" in same else None,
            # An image cannot be paired with one that the store lacks.
            roles={k: v for k, v in info.kinds.items() if k in same and (has_image or v is not ImageField)},
            label_column=info.label_column if "label" in same else None,
            group=info.group if info.group in {"", *same} else None,
            category_ids=info.category_ids if BOX_LABELS in same else None,
        )
    )

"""Writes a store's shards on Apache Beam.

Each shard's pieces are pickled into a file in the staging folder, so the Beam pipeline holds only file names.
"""

import functools
import hashlib
import itertools
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from input_pipeline.io import buckets
from input_pipeline.io.packages import require
from input_pipeline.io.resources import usable_cores
from input_pipeline.schema import DataError
from input_pipeline.store.shards import Chunk, Piece
from input_pipeline.store.staging import ShardRecord, StagingDir
from input_pipeline.store.writing import WorkerError, Writers

_TRIES = 3  # The local runners never retry a failed task themselves.
_LOCAL_RUNNERS = ("direct", "fnapi", "prism")

Serialize = Callable[[list[Piece]], bytes]

_log = logging.getLogger(__name__)


class _Job(NamedTuple):
    """One shard to write. A worker checks the hash, so that it runs only what this process pickled."""

    number: int
    file: str
    sha256: str


def on_beam(options: Sequence[str], serialize_for_remote: Serialize = pickle.dumps) -> Writers:
    """Returns `Writers` that write each shard in a Beam task.

    Args:
        options: Beam's command-line flags. If they name no runner, this machine's cores are used.
        serialize_for_remote: Pickles a shard's pieces for the workers of a runner that is not local.
    """
    beam = require("apache_beam")
    runner = beam.options.pipeline_options.StandardOptions(list(options)).runner
    is_local = not runner or any(name in runner.lower() for name in _LOCAL_RUNNERS)
    if not runner:
        local = ["--direct_running_mode=multi_processing", f"--direct_num_workers={usable_cores()}"]
        options = ["--runner=FnApiRunner", *local, *options]  # The default runner would download a program.
    serialize = pickle.dumps if is_local else serialize_for_remote
    return Writers(functools.partial(_run_pipeline, list(options), serialize), shard_arrays=True)


def _run_pipeline(
    options: list[str],
    serialize: Serialize,
    staging: StagingDir,
    pieces: Iterable[tuple[int, Piece]],
    on_progress: Callable[[int], object],
) -> Iterator[ShardRecord]:
    beam = require("apache_beam")
    by_shard = itertools.groupby(pieces, key=lambda pair: pair[0])
    jobs = [_stage(staging, number, serialize([piece for _, piece in group])) for number, group in by_shard]
    _log.info("Writing %d shard(s) on Beam.", len(jobs))
    try:
        if jobs:
            pipeline = beam.Pipeline(options=beam.options.pipeline_options.PipelineOptions(options))
            _ = pipeline | beam.Create(list(map(tuple, jobs))) | "Write shards" >> beam.Map(_run_job, staging)
            pipeline.run().wait_until_finish()
    except Exception as error:  # Each runner raises its own types, usually with a worker's traceback.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise WorkerError(f"Beam failed: {cause} Run it again to resume from the finished shards.") from error
    records = {record.number: record for record in staging.finished()}
    for job in jobs:
        if job.number not in records:
            raise WorkerError(
                f"Beam has finished, but shard {job.number} is not in {staging.address}. Make sure that all "
                "of its workers can write to that same folder or bucket."
            )
        yield records[job.number]
        on_progress(records[job.number].shard["rows"])


def _stage(staging: StagingDir, number: int, data: bytes) -> _Job:
    """Puts a shard's pickled pieces where the workers can read them. It keeps no local copy of a bucket's."""
    file = staging.folder / f"{staging.plan}-{number}.pieces"
    buckets.write_file(file, data)
    if buckets.address_of(file):
        file.unlink()
    return _Job(number, file.name, hashlib.sha256(data).hexdigest())


def _run_job(values: tuple[int, str, str], staging: StagingDir) -> None:
    job = _Job(*values)
    for tries_left in reversed(range(_TRIES)):
        try:
            file = staging.folder / job.file
            data = buckets.read_file(file) or b""
            if hashlib.sha256(data).hexdigest() != job.sha256:
                raise DataError(f"A worker found {buckets.shown(file)} missing or changed.")
            return staging.consume(staging.write(job.number, map(_run_piece, pickle.loads(data))))
        except Exception as error:
            if not tries_left:
                raise
            _log.warning("Shard %d failed, and will be retried: %r", job.number, error)


def _run_piece(piece: Piece) -> Chunk:
    """Runs a piece, and runs it again if a file could not be read, because a network disk may fail once."""
    chunk = piece()
    return piece() if chunk.faults else chunk

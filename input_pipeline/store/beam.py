"""Writing a store's shards on Apache Beam.

Each shard's pieces are pickled into a file of the workshop, so the pipeline holds only those files' names.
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
from input_pipeline.store.staging import Receipt, Workshop
from input_pipeline.store.writing import Writers, WritersError

_TRIES = 3  # the local runners never try again themselves
_LOCAL_RUNNERS = ("direct", "fnapi", "prism")

Pack = Callable[[list[Piece]], bytes]

_log = logging.getLogger(__name__)


class _Job(NamedTuple):
    number: int
    file: str
    sha256: str  # a worker runs nothing that this process did not write


def on_beam(options: Sequence[str], pack_for_afar: Pack = pickle.dumps) -> Writers:
    """`options` are Beam's command-line flags. With no runner among them, it uses this machine's cores.

    `pack_for_afar` pickles pieces for the workers of any other runner.
    """
    beam = require("apache_beam")
    runner = beam.options.pipeline_options.StandardOptions(list(options)).runner
    is_here = not runner or any(name in runner.lower() for name in _LOCAL_RUNNERS)
    if not runner:
        local = ["--direct_running_mode=multi_processing", f"--direct_num_workers={usable_cores()}"]
        options = ["--runner=FnApiRunner", *local, *options]  # the default one would download a program
    return Writers(
        functools.partial(_write, list(options), pickle.dumps if is_here else pack_for_afar), cuts_arrays=True
    )


def _write(
    options: list[str],
    pack: Pack,
    workshop: Workshop,
    pieces: Iterable[tuple[int, Piece]],
    done: Callable[[int], object],
) -> Iterator[Receipt]:
    beam, by_shard = require("apache_beam"), itertools.groupby(pieces, key=lambda pair: pair[0])
    jobs = [_staged(workshop, number, pack([piece for _, piece in own])) for number, own in by_shard]
    _log.info("Writing %d shard(s) on Beam.", len(jobs))
    try:
        if jobs:
            pipeline = beam.Pipeline(options=beam.options.pipeline_options.PipelineOptions(options))
            _ = pipeline | beam.Create(list(map(tuple, jobs))) | "Write shards" >> beam.Map(_run, workshop)
            pipeline.run().wait_until_finish()
    except Exception as error:  # each runner raises its own kinds, as a rule with a worker's traceback
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise WritersError(f"Beam failed: {cause} Run it again to go on from the finished shards.") from error
    receipts = {receipt.number: receipt for receipt in workshop.finished()}
    for job in jobs:
        if job.number not in receipts:
            raise WritersError(
                f"Beam has ended, but shard {job.number} is not in {workshop.address}. Its workers must all "
                "reach that very folder or bucket."
            )
        yield receipts[job.number]
        done(receipts[job.number].shard["rows"])


def _staged(workshop: Workshop, number: int, data: bytes) -> _Job:
    job = _Job(number, f"{workshop.plan}-{number}.pieces", hashlib.sha256(data).hexdigest())
    buckets.write_file(file := workshop.folder / job.file, data)
    if buckets.address_of(file):
        file.unlink()
    return job


def _run(described: tuple[int, str, str], workshop: Workshop) -> None:
    job = _Job(*described)
    for tries_left in reversed(range(_TRIES)):
        try:
            data = buckets.read_file(file := workshop.folder / job.file) or b""
            if hashlib.sha256(data).hexdigest() != job.sha256:
                raise DataError(f"A worker finds {buckets.shown(file)} missing or changed.")
            return workshop.use(workshop.write(job.number, map(_made, pickle.loads(data))))
        except Exception as error:
            if not tries_left:
                raise
            _log.warning("Shard %d failed, and is tried again: %r", job.number, error)


def _made(piece: Piece) -> Chunk:
    """A file that could not be read gets a second try, as a network's disk may fail once."""
    return piece() if (chunk := piece()).faults else chunk

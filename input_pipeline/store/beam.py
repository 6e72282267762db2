"""With `prepare --out ADDRESS --beam`, Apache Beam's workers write the shards.

Every argument after `--beam` goes to Beam. If they name no runner, it starts one process for each core of
this machine. **Only Beam's local runner has been tested.**

```
pip install '.[beam]'
python -m input_pipeline prepare ~/photos --out /shared/photos --beam
```

Remote workers need this package. Give them a source distribution, which they compile for their own platform:

```
pip install build && python -m build --sdist
python -m input_pipeline prepare ~/photos --store-size 256 --out gs://my-bucket/photos --beam \\
    --runner=DataflowRunner --project=my-project --region=us-central1 \\
    --temp_location=gs://my-bucket/tmp --extra_package=dist/flax_input_pipeline-VERSION.tar.gz
```

- The store has the same digest as one that is prepared without Beam, so saved positions work with either.
- A shard that fails is tried three times. Running the command again keeps the finished shards.
- The `beam` extra includes Beam's packages for Google Cloud. Those packages and Beam's flags are checked
  before anything is uploaded.
- Workers must be able to reach `--out`. If that is a bucket, the input's bytes are sent to them through it.
  If it is a shared disk, they must see the input at the same path.
- A worker holds about 16 MB of input in memory at a time, and writes its shard to its own disk.
- Workers decode, check and resize the images. The machine that starts them still reads the input once, and
  reads the finished store once to compute its digest.
- A saved store or a `.npy` file needs no such work, so the starting machine copies it by itself.
"""

# Each piece is pickled into a file of its own in the staging folder, and a worker reads one at a time. So the
# Beam pipeline holds only hashes, and a worker's memory does not grow with the size of its shard's input.

import functools
import hashlib
import itertools
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from input_pipeline.io import paths
from input_pipeline.io.packages import require
from input_pipeline.io.resources import in_threads, usable_cores
from input_pipeline.io.retry import with_retries
from input_pipeline.schema import DataError
from input_pipeline.store.shards import Chunk, Piece
from input_pipeline.store.staging import ShardRecord, StagingDir
from input_pipeline.store.writing import WorkerError, Writers

_LOCAL_RUNNERS = ("direct", "fnapi", "prism")

Serialize = Callable[[Piece], bytes]

_log = logging.getLogger(__name__)


def on_beam(options: Sequence[str], serialize_for_remote: Serialize = pickle.dumps) -> Writers:
    """Returns `Writers` that write each shard in a Beam task.

    Args:
        options: Beam's command-line flags. If they name no runner, this machine's cores are used.
        serialize_for_remote: Pickles a piece for the workers of a runner that is not local.

    Raises:
        DataError: If a package that the runner needs is missing.
        ValueError: If Beam refuses the flags.
    """
    beam = require("apache_beam")
    runner = beam.options.pipeline_options.StandardOptions(list(options)).runner
    is_local = not runner or any(name in runner.lower() for name in _LOCAL_RUNNERS)
    if not runner:
        local = ["--direct_running_mode=multi_processing", f"--direct_num_workers={usable_cores()}"]
        options = ["--runner=FnApiRunner", *local, *options]  # The default runner would download a program.
    elif "dataflow" in runner.lower():
        require("apache_beam.runners.dataflow.internal.apiclient")
    _new_pipeline(options)  # This checks the flags, before hours are spent on uploading the input.
    serialize = pickle.dumps if is_local else serialize_for_remote
    return Writers(functools.partial(_run_pipeline, list(options), serialize), shard_arrays=True)


def _new_pipeline(options: Sequence[str]) -> Any:
    beam = require("apache_beam")
    return beam.Pipeline(options=beam.options.pipeline_options.PipelineOptions(list(options)))


def _run_pipeline(
    options: list[str],
    serialize: Serialize,
    staging: StagingDir,
    pieces: Iterable[tuple[int, Piece]],
    on_progress: Callable[[int], object],
) -> Iterator[ShardRecord]:
    beam = require("apache_beam")
    by_shard = itertools.groupby(pieces, key=lambda pair: pair[0])
    jobs = {number: _stage(staging, serialize, (piece for _, piece in group)) for number, group in by_shard}
    _log.info("Writing %d shard(s) on Beam.", len(jobs))
    try:
        if jobs:
            pipeline = _new_pipeline(options)
            _ = pipeline | beam.Create(list(jobs.items())) | "Write shards" >> beam.Map(_run_job, staging)
            pipeline.run().wait_until_finish()
    except Exception as error:  # Each runner raises its own types, usually with a worker's traceback.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise WorkerError(f"Beam failed: {cause} Run it again to resume from the finished shards.") from error
    records = {record.number: record for record in staging.finished()}
    for number in jobs:
        if number not in records:
            raise WorkerError(
                f"Beam has finished, but shard {number} is not in {staging.store}. Make sure that all "
                "of its workers can write to that same folder or bucket."
            )
        yield records[number]
        on_progress(records[number].shard["rows"])


def _stage(staging: StagingDir, serialize: Serialize, pieces: Iterable[Piece]) -> str:
    """Puts a shard's pieces where the workers can read them, and returns the hash of the list of them."""

    def put_piece(piece: Piece) -> str:
        return _put(staging, serialize(piece))

    hashes = in_threads(functools.partial(put_piece, piece) for piece in pieces)
    return _put(staging, " ".join(hashes).encode())


def _put(staging: StagingDir, data: bytes) -> str:
    sha256 = hashlib.sha256(data).hexdigest()
    paths.write_file(staging.folder / sha256, data)
    return sha256


def _get(staging: StagingDir, sha256: str) -> bytes:
    """Returns what `_put` wrote. Checking the hash means that a worker runs only what the driver pickled."""
    data = paths.read_file(staging.folder / sha256) or b""
    if hashlib.sha256(data).hexdigest() != sha256:
        raise DataError(f"A worker found {staging.folder / sha256} missing or changed.")
    return data


def _run_job(job: tuple[int, str], staging: StagingDir) -> None:
    number, sha256 = job

    def write() -> None:
        pieces = (pickle.loads(_get(staging, each)) for each in _get(staging, sha256).decode().split())
        staging.consume(staging.write(number, map(_run_piece, pieces)))

    # The local runners never retry a failed task themselves.
    with_retries(write, f"shard {number}", is_patient=lambda _: False)


def _run_piece(piece: Piece) -> Chunk:
    """Runs a piece, and runs it again if a file could not be read, because a network disk may fail once."""
    chunk = piece()
    return piece() if chunk.faults else chunk

"""One process of a test cluster. It calls `map` in the ways that could go wrong, and prints what happened."""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np

from tests import clusters

calls = []
_TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)


@jax.jit
def _encode(batch):
    pixels = batch["image"][:, 0, 0].astype(np.float32)
    return {**batch, "features": pixels @ _TABLE - pixels.min()}  # The minimum needs every process's rows.


def encode(batch):
    from input_pipeline.loading.export import to_numpy

    calls.append(None)
    if len(calls) == int(os.environ.get("KILL_AT_CALL", "0")):
        os.kill(os.getpid(), signal.SIGKILL)
    outputs = _encode(batch)
    if len(calls) == int(os.environ.get("FAIL_AT_CALL", "0")):
        raise RuntimeError("out of memory")
    own = to_numpy(batch)["id"]
    return outputs | {"wide": own.astype(np.int64) << 40, "words": [["w"] * (n % 3 + 1) for n in own]}


def mapped(folder, function=encode, count=100):
    import input_pipeline as ip
    from tests.helpers import small_source

    calls.clear()
    source = small_source(count).with_columns(
        label=["a", "b"] * (count // 2), name=list(map(str, range(count)))
    )
    return source.map(function, folder, batch_size=8, keep="name", transform=ip.center_crop(4))


def _outcome(*arguments, **options):
    try:
        source = mapped(*arguments, **options)
    except Exception as error:
        return str(error)
    return [source.digest, source.info.class_names, len(calls)]


def main(root):
    index = jax.process_index()
    outcomes = {"whole": _outcome(root / "whole")}
    for failing in range(jax.process_count()):
        os.environ["FAIL_AT_CALL"] = "11" if index == failing else "0"
        outcomes[f"{failing} fails"] = _outcome(root / f"resumed-{failing}")
        os.environ["FAIL_AT_CALL"] = "0"
        outcomes[f"after {failing}"] = _outcome(root / f"resumed-{failing}")
    outcomes["own disks"] = _outcome(root / f"disk-{index}")
    outcomes["own sources"] = _outcome(root / "other", count=100 + 2 * index)
    outcomes["nan"] = _outcome(root / "other", jax.jit(lambda batch: {"x": 1 / (batch["id"] - 30)}))
    print(json.dumps(outcomes))


if __name__ == "__main__":
    clusters.join(sys.argv[3:])
    {"cluster": main, "once": mapped}[sys.argv[1]](Path(sys.argv[2]))

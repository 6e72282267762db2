"""Damages a workdir in many ways, and checks that each resume ends bit for bit or names the damaged file.

```sh
python -m benchmarks.faults --data-dir DATA --count 200
```

Each fault flips a byte of one file, truncates it or deletes it. Half of the faults are in a stopped run, and
half in a finished one. Half resume with the config, and half with the workdir alone.
"""

import argparse
import collections
import json
import random
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from ml_collections import ConfigDict

from train import shipped_config
from train.errors import RunError
from train.run import run_training
from train.workdir import saved_config

SAME, NAMED = "ended bit for bit", "stopped, naming the file"


class Trial(NamedTuple):
    fault: str
    outcome: str


def trials(config: ConfigDict, scratch: Path, count: int, seed: int = 0) -> Iterator[Trial]:
    """Yields each fault with its outcome. `config` must leave at least three checkpoints."""
    run_training(config, finished := scratch / "finished")
    expected = _ending(finished, finished, config.num_steps)
    stopped = shutil.copytree(finished, scratch / "stopped")
    shutil.rmtree(stopped / f"checkpoints/{config.num_steps}")
    (stopped / "results.json").unlink()
    generator = random.Random(seed)
    for number in range(count):
        start = (stopped, finished)[number % 2]
        file = _some_file(run := shutil.copytree(start, scratch / "run"), generator)
        fault = f"{_damage(file, generator)} {file.relative_to(run)} of a {start.name} run"
        try:
            run_training(config if number // 2 % 2 else saved_config(str(run)), run)
            outcome = SAME if _ending(run, finished, config.num_steps) == expected else "ENDED OTHERWISE"
        except RunError as error:
            outcome = NAMED if file.name in str(error) else f"STOPPED WITHOUT NAMING IT: {error}"
        except Exception as error:
            outcome = f"RAISED {error!r:.300}"
        yield Trial(fault, outcome)
        shutil.rmtree(run)


def _some_file(run: Path, generator: random.Random) -> Path:
    """Draws a kind of file first, as otherwise nearly every file drawn would be a piece of an array."""
    kinds = collections.defaultdict(list)
    for file in sorted(each for each in run.rglob("*") if each.is_file() and each.stat().st_size):
        kinds[re.sub(r"/d/\w+|/\d+|tfevents.*", "", f"/{file.relative_to(run)}")].append(file)
    return generator.choice(generator.choice(list(kinds.values())))


def _damage(file: Path, generator: random.Random) -> str:
    content = bytearray(file.read_bytes())
    kind, at = generator.choice(["flipped", "cut", "deleted"]), generator.randrange(len(content))
    # One bit leaves text as text, and so is the harder to notice.
    content[at] ^= generator.choice([1 << generator.randrange(8), generator.randrange(1, 256)])
    file.write_bytes(content if kind == "flipped" else content[:at])
    if kind == "deleted":
        file.unlink()
    return kind if kind == "deleted" else f"{kind} at byte {at}:"


def _ending(run: Path, unbroken: Path, step: int) -> tuple[Any, list[bytes]]:
    """Returns the scores, and every array of the last checkpoint."""
    state, checkpointer = f"checkpoints/{step}/state", ocp.PyTreeCheckpointer()
    tree = checkpointer.metadata(unbroken / state).item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    arrays = jax.tree.leaves(checkpointer.restore(run / state, restore_args=as_numpy))
    return json.loads((run / "results.json").read_text())["eval"], [array.tobytes() for array in arrays]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args, config = parser.parse_args(), shipped_config("mnist")
    config.update(data_dir=args.data_dir, num_steps=40, checkpoint_every=10, log_every=5)
    config.splits.update(validation="train[-256:]", test="test[:256]")
    config.convnet.update(widths=(8, 16), strides=(2, 2))
    outcomes: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        jax.config.update("jax_compilation_cache_dir", f"{scratch}/compiled")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        for fault, outcome in trials(config, Path(scratch), args.count, args.seed):
            print(f"{fault}: {outcome}", flush=True)
            outcomes[outcome] += 1
    print("\n".join(f"{count:>4} {outcome}" for outcome, count in outcomes.most_common()))
    sys.exit(bool(outcomes.keys() - {SAME, NAMED}))


if __name__ == "__main__":
    main()

"""Times the train loop with its data on the host and on the devices.

```sh
python -m benchmarks.dispatch --data-dir DATA
```

It trains one linear layer on MNIST at batch 32, for 20,000 steps in each mode, three times in turn. It prints
the median ratio of steps a second, and the test accuracies. The step is so short that the host's work
dominates, so a larger model gains less.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
from flax import nnx

_BATCH_SIZE, _STEPS, _ROUNDS = 32, 20_000, 3


class OneLayer(nnx.Module):
    def __init__(self, input_shape: tuple[int, ...], num_classes: int, *, rngs: nnx.Rngs) -> None:
        self.head = nnx.Linear(math.prod(input_shape), num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return self.head(inputs.reshape(len(inputs), -1))


def _train(data_dir: str, on_device: bool) -> tuple[float, float]:
    """Returns the steps a second that a whole run logs, and its test accuracy."""
    fields = {
        "model": f"{__file__}:OneLayer",
        "data_dir": data_dir,
        "batch_size": _BATCH_SIZE,
        "num_steps": _STEPS,
        "checkpoint_every": _STEPS,
        "on_device": on_device,
    }
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "train.main", "--config=configs/mnist.py", f"--workdir={workdir}"]
        subprocess.run([*command, *flags], check=True, stdout=sys.stderr)
        last_line = json.loads(Path(workdir, "metrics.jsonl").read_text().splitlines()[-1])
        results = json.loads(Path(workdir, "results.json").read_text())
    return last_line["examples_per_second"] / _BATCH_SIZE, results["eval"]["test"]["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.dispatch", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data-dir", required=True, help="holds MNIST")
    data_dir, ratios = parser.parse_args().data_dir, []
    for _ in range(_ROUNDS):
        (host, host_accuracy), (device, device_accuracy) = _train(data_dir, False), _train(data_dir, True)
        ratios.append(device / host)
        print(
            f"Steps a second: {host:,.0f} from the host and {device:,.0f} on the devices, {ratios[-1]:.2f}x. "
            f"Test accuracy: {host_accuracy:.2%} and {device_accuracy:.2%}.",
            flush=True,
        )
    print(f"The median ratio is {statistics.median(ratios):.2f}x.")


if __name__ == "__main__":
    main()

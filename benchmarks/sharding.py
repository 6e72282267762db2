"""Checks that gradient accumulation and `fsdp` give a plain run's losses, and measures the memory they save.

```sh
python -m benchmarks.sharding --data-dir DATA
```

The devices are CPUs, and the processes are real ones on this machine. For the losses, it trains the
Transformer of `lra_mnist`, which has no batch norm, for 20 steps. It tries `accumulation_steps=4`, and `fsdp`
on four devices, on two processes of two devices, and there with accumulation too.

For memory, it counts what each of four devices holds of a ResNet-50's state under AdamW between steps. It
then compares a step of `cifar10:convnet` at batch 256 with and without `accumulation_steps=4`.
"""

import argparse
import collections
import json
import os
import socket
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import jax

from train import cpu, hosts, shipped_config, stepping
from train.learner import Learner
from train.run import open_task

# The Transformer has no batch norm, whose statistics would be each part's own.
_COMMAND = [sys.executable, "-m", "train.main", "--config=configs/lra_mnist.py:transformer"]
_COMMAND += ["--config.num_steps=20", "--config.log_every=1"]
_RUNS = [  # processes, devices in each, fields
    (1, 1, ["accumulation_steps=4"]),
    (1, 4, ["fsdp=True"]),
    (2, 2, ["fsdp=True"]),
    (2, 2, ["fsdp=True", "accumulation_steps=2"]),
]


def losses(data_dir: Path, processes: int, devices: int, fields: list[str]) -> list[float]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = [
            f"--coordinator_address=127.0.0.1:{probe.getsockname()[1]}",
            f"--num_processes={processes}",
        ]
    with tempfile.TemporaryDirectory() as workdir:
        command = [*_COMMAND, f"--workdir={workdir}", f"--config.data_dir={data_dir}"]
        command += [f"--config.{field}" for field in fields]
        running = [
            subprocess.Popen(
                [*command, *([*cluster, f"--process_id={index}"] if processes > 1 else [])],
                env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
                stdout=subprocess.DEVNULL,  # Gloo prints each connection
            )
            for index in range(processes)
        ]
        if set(map(subprocess.Popen.wait, running)) != {0}:
            sys.exit(f"This failed: {' '.join(command)}")
        lines = Path(workdir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["train/loss"] for line in lines]


def bytes_held(data_dir: Path, *, fsdp: bool) -> int:
    """Returns the bytes of a ResNet-50's train state on the fullest device, after a step."""
    config = shipped_config("cifar100:convnet")
    config.update(model="resnet", fsdp=fsdp, batch_size=8, data_dir=str(data_dir))
    config.resnet.update(depth=50, small_stem=False)
    learner = Learner(task := open_task(config))
    state, _ = learner.train_step(learner.initial_state(), *task.data.train.raw(0), jax.numpy.zeros(1, int))
    held = collections.Counter[jax.Device]()
    for array in jax.tree.leaves(state):
        held.update({shard.device: shard.data.nbytes for shard in array.addressable_shards})
    return max(held.values())


def step_cost(data_dir: Path, accumulation_steps: int) -> tuple[int, float]:
    """Returns the bytes on each device and the seconds that a conv net's train step takes."""
    config = shipped_config("cifar10:convnet")
    config.update(batch_size=256, accumulation_steps=accumulation_steps, data_dir=str(data_dir))
    learner = Learner(task := open_task(config))
    state, inputs = learner.initial_state(), (*task.data.train.raw(0), hosts.StopRequests().stop_flags())
    compiled = learner.train_step.lower(state, *inputs).compile()

    def take_step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(compiled(state, *inputs))

    return stepping.peak_memory(compiled), min(timeit.repeat(take_step, number=1, repeat=20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="holds MNIST, CIFAR-10 and CIFAR-100")
    data_dir = parser.parse_args().data_dir
    plain = losses(data_dir, 1, 1, [])
    for processes, devices, fields in _RUNS:
        found = losses(data_dir, processes, devices, fields)
        gap = max(abs(ours - theirs) for ours, theirs in zip(found, plain, strict=True))
        print(f"{' '.join(fields)} on {processes} x {devices}: {len(found)} losses within {gap:.1e}")
    cpu.tune()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    whole, part = bytes_held(data_dir, fsdp=False), bytes_held(data_dir, fsdp=True)
    print(f"ResNet-50 on 4 devices: each holds {part / 1e6:.1f} of {whole / 1e6:.1f} MB, {part / whole:.1%}")
    (whole, plain_seconds), (part, seconds) = step_cost(data_dir, 1), step_cost(data_dir, 4)
    print(f"A conv net in 4 parts: {part / whole:.0%} of the memory, {seconds / plain_seconds:.2f}x the time")


if __name__ == "__main__":
    main()

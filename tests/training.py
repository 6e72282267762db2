"""Shrinks the shipped configs to a few quick steps."""

import importlib
import json

import jax
import numpy as np
import orbax.checkpoint as ocp

from tests.helpers import cifar10_files, cifar100_files, write_files, write_idx

SMALL = {
    "num_steps": 2,
    "batch_size": 8,
    "convnet.widths": (4, 4),
    "convnet.strides": (2, 2),
    "resnet.width": 2,
    "generator.size": 40,
    "ssm.width": 4,
    "ssm.depth": 1,
    "transformer.width": 8,
    "vae.width": 2,
    "vae.hidden": 8,
    "unet.widths": (4, 8),
    "unet.blocks": 1,
    "sampler.steps": 2,
}


def write_all_data(folder):
    write_idx(folder / "mnist")
    write_files(folder / "cifar10", cifar10_files("binary"))
    write_files(folder / "cifar100", cifar100_files())
    return folder


def small_overrides(name, data_dir):
    module, _, variant = name.partition(":")
    config = importlib.import_module(f"configs.{module}").get_config(variant)
    return config, {"data_dir": str(data_dir)} | {k: v for k, v in SMALL.items() if k.split(".")[0] in config}


def small_config(name, data_dir, **changes):
    config, overrides = small_overrides(name, data_dir)
    config.update_from_flattened_dict(overrides | changes)
    return config


def small_command(name, data_dir, workdir, **changes):
    flags = [f"--config.{k}={v}" for k, v in (small_overrides(name, data_dir)[1] | changes).items()]
    return ["-m", "train.main", f"--config=configs/{name}.py", f"--workdir={workdir}", *flags]


def logged(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def saved_bytes(workdir, step):
    """Every array of a checkpoint, as bytes."""
    path, checkpointer = workdir / f"checkpoints/{step}/state", ocp.PyTreeCheckpointer()
    tree = checkpointer.metadata(path).item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    return [array.tobytes() for array in jax.tree.leaves(checkpointer.restore(path, restore_args=as_numpy))]

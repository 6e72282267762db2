"""Shrinks the shipped configs to a few quick steps."""

import itertools
import json
import os
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from tests.boxes import painted_scenes, write_voc
from tests.helpers import cifar10_files, cifar100_files, random_images, write_files, write_idx
from tests.photos import write_captioned, write_masks
from train import shipped_config
from train.config import config_module, config_names
from train.tasks.model_choice import MODELS

# Otherwise Orbax compiles a program for each shape of array, to share its writing among the eight devices.
ocp.type_handlers.register_type_handler(
    jax.Array, ocp.type_handlers.ArrayHandler(use_replica_parallel=False), override=True
)

CONFIGS = config_names()
VARIANTS = [
    *CONFIGS,
    *(f"{name}:{each}" for name in CONFIGS for each in config_module(name).VARIANTS),
]
_FOLDERS = {"siglip": "captioned", "detection": "cells"}
NET = """
import math
from flax import nnx

class Net(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs):
        self.head = nnx.Linear(math.prod(input_shape), num_classes, rngs=rngs)

    def __call__(self, x):
        return self.head(x.reshape(len(x), -1))
"""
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
    "vit.width": 8,
    "vit.depth": 1,
    "segmenter.widths": (4, 4),
    "segmenter.blocks": 2,
    "detector.widths": (4, 4),
    "detector.blocks": 2,
}


def write_all_data(folder):
    write_idx(folder / "mnist")
    write_voc(folder / "cells", painted_scenes(12))
    write_files(folder / "cifar10", cifar10_files("binary"))
    write_files(folder / "cifar100", cifar100_files())
    write_masks(folder / "streets")
    write_captioned(folder / "captioned")
    return folder


def dataset_for(config, data_dir):
    """The config's data set, or for one that has none, a folder of `write_all_data` that suits it."""
    return config.dataset or f"{data_dir}/{_FOLDERS.get(config.task, 'streets')}"


def small_overrides(name, data_dir, changes):
    """The config, and `changes` after those of SMALL that would have an effect beside them."""
    config = shipped_config(name)
    places = {"data_dir": str(data_dir)} | (
        {} if config.dataset else {"dataset": dataset_for(config, data_dir)}
    )
    model = changes.get("model", config.model)
    unused = MODELS.keys() - {"resnet" if model == "pretrained" else model}
    if not str(changes.get("dataset", config.dataset)).startswith("generated"):
        unused.add("generator")
    if changes.get("num_epochs"):
        unused.add("num_steps")
    small = {k: v for k, v in SMALL.items() if k.split(".")[0] in set(config) - unused}
    return config, places | small | changes


def small_config(name, data_dir, **changes):
    config, overrides = small_overrides(name, data_dir, changes)
    config.update_from_flattened_dict(overrides)
    return config


def linear_config(dataset, folder, **changes):
    """The cheapest run: NET, which is written to `folder`, on a user's data."""
    (folder / "net.py").write_text(NET)
    return small_config(
        "mnist", folder, **{"dataset": str(dataset), "model": f"{folder}/net.py:Net"} | changes
    )


def write_arrays(file, labels, **splits):
    """An .npz of 8 x 8 images for `labels`, in the train split and in each of `splits`, by its seed."""
    arrays = {}
    for split, seed in ({"train": 0} | splits).items():
        arrays |= {f"x_{split}": random_images(len(labels), (8, 8, 3), seed), f"y_{split}": labels}
    np.savez(file, **arrays)
    return file


def write_weights(path, width=2, blocks=2):
    """A narrow ResNet-18, in PyTorch's names and layouts."""
    generator, tensors = np.random.RandomState(0), {}

    def add(conv, norm, outputs, inputs, kernel):
        tensors[f"{conv}.weight"] = generator.randn(outputs, inputs, kernel, kernel) / kernel / inputs**0.5
        for part in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{part}"] = generator.uniform(0.5, 1, outputs)

    add("conv1", "bn1", width, 3, 7)
    for stage in range(4):
        outputs, inputs = width << stage, width << max(stage - 1, 0)
        for block, number in itertools.product(range(blocks), (1, 2)):
            place = f"layer{stage + 1}.{block}"
            add(
                f"{place}.conv{number}",
                f"{place}.bn{number}",
                outputs,
                outputs if block or number > 1 else inputs,
                3,
            )
        if stage:
            add(f"layer{stage + 1}.0.downsample.0", f"layer{stage + 1}.0.downsample.1", outputs, inputs, 1)
    tensors |= {"fc.weight": generator.randn(5, 8 * width), "fc.bias": generator.randn(5)}
    safetensors.numpy.save_file({name: x.astype(np.float32) for name, x in tensors.items()}, path)
    return tensors


def write_vit(folder, family="dinov2", patch=4):
    """A tiny one for images of 4 x 4 patches, as the transformers package saves it."""
    generator, is_dino = np.random.RandomState(0), family == "dinov2"
    shapes = {"embeddings.cls_token": (1, 1, 8), "embeddings.position_embeddings": (1, 17, 8)}
    layers = {"embeddings.patch_embeddings.projection": (8, 3, patch, patch), "layernorm": (8,)}
    names = (
        "norm1 norm2 mlp.fc1 mlp.fc2"
        if is_dino
        else "layernorm_before layernorm_after intermediate.dense output.dense"
    )
    for place in ("encoder.layer.0", "encoder.layer.1"):
        own = dict(zip(names.split(), [(8,), (8,), (16, 8), (8, 16)], strict=True))
        own |= {f"attention.attention.{name}": (8, 8) for name in ("query", "key", "value")}
        layers |= {
            f"{place}.{name}": shape for name, shape in (own | {"attention.output.dense": (8, 8)}).items()
        }
        shapes |= {f"{place}.layer_scale{n}.lambda1": (8,) for n in (1, 2) if is_dino}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    prefix = "" if is_dino else "vit."
    tensors = {
        prefix + name: generator.randn(*shape).astype(np.float32) / 2 for name, shape in shapes.items()
    }
    config = {"model_type": family, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"patch_size": patch, "image_size": 4 * patch, "layer_norm_eps": 1e-6}
    config |= {"mlp_ratio": 2} if is_dino else {"intermediate_size": 16}
    pixels = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    files = {
        "config.json": json.dumps(config).encode(),
        "preprocessor_config.json": json.dumps(pixels).encode(),
    }
    write_files(folder, files | {"model.safetensors": safetensors.numpy.save(tensors)})
    return folder


def small_transfer_config(photos, folder, **changes):
    weights = Path(folder, f"weights{os.getpid()}.safetensors")
    write_weights(weights)
    sizes = {"pipeline.resize_size": 40, "pipeline.crop_size": 32}
    return small_config("transfer", folder, dataset=str(photos), pretrained=str(weights), **sizes, **changes)


def small_command(name, data_dir, workdir, **changes):
    file = "configs/{}.py{}{}".format(*name.partition(":"))
    flags = [f"--config.{k}={v}" for k, v in small_overrides(name, data_dir, changes)[1].items()]
    return ["-m", "train.main", f"--config={file}", f"--workdir={workdir}", *flags]


def logged(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def in_tensorboard(workdir):
    """Each tag's plug-in and its values by step, as TensorBoard's own reader finds them."""
    events = EventAccumulator(str(workdir), tensor_size_guidance={"images": 0, "scalars": 0}).Reload()
    return {
        tag: (
            events.SummaryMetadata(tag).plugin_data.plugin_name,
            {event.step: make_ndarray(event.tensor_proto) for event in events.Tensors(tag)},
        )
        for tag in events.Tags()["tensors"]
    }


def saved_bytes(workdir, step):
    """Every array of a checkpoint, as bytes."""
    path, checkpointer = workdir / f"checkpoints/{step}/state", ocp.PyTreeCheckpointer()
    tree = checkpointer.metadata(path).item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    return [array.tobytes() for array in jax.tree.leaves(checkpointer.restore(path, restore_args=as_numpy))]

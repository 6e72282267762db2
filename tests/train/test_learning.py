"""Each task learns: its loss falls, on a batch that it is never trained on."""

import jax
import numpy as np
import pytest

from tests.boxes import painted_scenes, write_voc
from tests.helpers import cifar10_files, idx_bytes, write_files
from tests.photos import write_captioned, write_masks
from tests.training import small_config, write_weights
from train.config_fields import TASKS
from train.hosts import StopRequests
from train.learner import Learner, compute_means
from train.run import open_task

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_devices")]

STEPS, BATCH_SIZE = 40, 16
CONFIGS = {
    "classification": ("mnist", {}),
    "transfer": (
        "transfer",
        {"dataset": "mnist", "per_class": 0, "pipeline.resize_size": 8, "pipeline.crop_size": 8},
    ),
    "lra": ("lra_mnist", {}),
    "vae": (
        "color_mnist",
        {"vae.width": 4, "vae.hidden": 32, "vae.latents": 4, "optimizer.learning_rate": 0.02},
    ),
    "denoise": ("denoise", {"unet.widths": (4,)}),
    "diffusion": ("diffusion", {"unet.widths": (16,), "optimizer.learning_rate": 0.02}),
    "simclr": (
        "simclr",
        {"convnet.widths": (16, 32), "pipeline.least_area": 1.0, "pipeline.color_strength": 0.0},
    ),
    "siglip": ("siglip", {"convnet.widths": (8, 8), "image_size": 8, "jitter": 0.0}),
    "detection": ("detection", {"image_size": 32, "detector.widths": (8,)}),
    "segmentation": (
        "segmentation",
        {"pipeline.crop_size": 16, "jitter": 0.0, "segmenter.widths": (16,), "optimizer.learning_rate": 0.2},
    ),
}


def write_dark_and_bright(folder, count=1000):
    """Small MNIST files whose classes, 0 and 1, a few steps can tell apart."""
    generator = np.random.RandomState(0)
    labels = generator.randint(2, size=count).astype(np.uint8)
    images = generator.randint(4, size=(count, 8, 8)).astype(np.uint8) + 252 * labels[:, None, None]
    for prefix in ("train", "t10k"):
        files = {"images-idx3-ubyte": idx_bytes(images), "labels-idx1-ubyte": idx_bytes(labels)}
        write_files(folder / "mnist", {f"{prefix}-{name}": data for name, data in files.items()})


@pytest.mark.parametrize("task_name", TASKS)
def test_training_lowers_the_loss(shallow_resnet, tmp_path, task_name):
    write_dark_and_bright(tmp_path)
    write_files(tmp_path / "cifar10", cifar10_files("binary", 150))
    write_masks(tmp_path / "streets")
    write_voc(tmp_path / "cells", painted_scenes(12))
    write_captioned(tmp_path / "captioned", (STEPS + 1) * BATCH_SIZE if task_name == "siglip" else 0)
    name, changes = CONFIGS[task_name]
    changes = {"num_steps": STEPS, "batch_size": BATCH_SIZE, "optimizer.learning_rate": 0.05, **changes}
    if task_name == "transfer":
        write_weights(weights := tmp_path / "weights.safetensors", blocks=1)
        changes |= {"pretrained": str(weights), "freeze_batch_norm": False, "optimizer.rates.head": 0.1}
    task = open_task(config := small_config(name, tmp_path, **changes))
    learner, stop_flags = Learner(task), StopRequests().stop_flags()
    unseen = task.data.train.raw(STEPS)  # still in the first epoch

    def loss(state):
        _, outcome = learner.train_step(
            jax.device_put(jax.device_get(state), state.step.sharding), *unseen, stop_flags
        )
        return compute_means(jax.device_get(outcome.means))["loss"]

    state = learner.with_starting_weights(learner.initial_state())
    before = loss(state)
    for raw in task.data.train.iterate(stop=STEPS, raw=True):
        state, _ = jax.block_until_ready(learner.train_step(state, *raw, stop_flags))
    after = loss(state)
    print(f"{task_name}: {before:.3f} to {after:.3f}")
    assert config.task == task_name and after < 0.7 * before

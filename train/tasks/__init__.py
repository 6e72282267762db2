"""Tasks by name. A task is its data, model, loss, metrics and pictures."""

from ml_collections import ConfigDict

from input_pipeline.base.errors import unknown_name
from train.tasks.base import Task
from train.tasks.classification import Classification
from train.tasks.denoise import Denoise
from train.tasks.diffusion import Diffusion
from train.tasks.lra import LongRangeArena
from train.tasks.transfer import Transfer
from train.tasks.vae import Autoencoding

_TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "transfer": Transfer,
    "lra": LongRangeArena,
    "vae": Autoencoding,
    "denoise": Denoise,
    "diffusion": Diffusion,
}


def create_task(config: ConfigDict) -> Task:
    if config.task not in _TASKS:
        raise unknown_name("task", config.task, _TASKS)
    return _TASKS[config.task](config)

"""Tasks by name or by import path."""

from ml_collections import ConfigDict

from train.tasks.base import Task
from train.tasks.import_paths import resolve

TASKS = {
    "classification": "train.tasks.classification:Classification",
    "transfer": "train.tasks.transfer:Transfer",
    "lra": "train.tasks.lra:LongRangeArena",
    "vae": "train.tasks.vae:Autoencoding",
    "denoise": "train.tasks.denoise:Denoise",
    "diffusion": "train.tasks.diffusion:Diffusion",
    "simclr": "train.tasks.simclr:SimCLR",
    "segmentation": "train.tasks.segmentation:Segmentation",
}


def task_class(config: ConfigDict) -> type[Task]:
    found = resolve("task", TASKS.get(config.task, config.task), TASKS)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ValueError(f"{config.task} is no task. Make it a subclass of train.Task.")
    if missing := ", ".join(sorted(found.__abstractmethods__)):
        raise ValueError(f"The task {config.task} lacks {missing}. Add what is missing.")
    return found


def create_task(config: ConfigDict) -> Task:
    return task_class(config)(config)

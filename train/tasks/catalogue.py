"""Finds a task's class by its name or import path, and creates the task."""

from ml_collections import ConfigDict

from input_pipeline.support import unknown_name
from train import tasks
from train.config_fields import is_import_path
from train.tasks.base import RunContext, Task
from train.user_code import UserCode

TASK_CLASSES: dict[str, type[Task]] = {
    "classification": tasks.Classification,
    "transfer": tasks.Transfer,
    "lra": tasks.LongRangeArena,
    "vae": tasks.Autoencoding,
    "denoise": tasks.Denoise,
    "diffusion": tasks.Diffusion,
    "simclr": tasks.SimCLR,
    "segmentation": tasks.Segmentation,
    "siglip": tasks.SigLIP,
    "detection": tasks.Detection,
}


def task_class(name: str, code: UserCode) -> type[Task]:
    """Returns the class that `config.task` names, or raises a ValueError that says what is wrong."""
    if name in TASK_CLASSES:
        return TASK_CLASSES[name]
    if not is_import_path(name):
        raise ValueError(
            f"{unknown_name('task', name, TASK_CLASSES)} Or name your own, as my_file.py:MyTask."
        )
    found = code.resolve("task", name)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ValueError(f"{name} is not a task. Make it a subclass of train.Task.")
    if missing := ", ".join(sorted(found.__abstractmethods__)):
        raise ValueError(f"The task {name} lacks {missing}. Add what is missing.")
    return found


def base_task_of(cls: type[Task]) -> str | None:
    """Returns the name of the nearest built-in task that a class inherits from, if there is one."""
    names: dict[type, str] = {built_in: name for name, built_in in TASK_CLASSES.items()}
    return next((names[parent] for parent in cls.__mro__ if parent in names), None)


def create_task(cls: type[Task], config: ConfigDict, context: RunContext) -> Task:
    """Creates a task. The context is set on a subclass, so a task's `__init__` takes only the config."""
    return type(cls.__name__, (cls,), {"run_context": context})(config)

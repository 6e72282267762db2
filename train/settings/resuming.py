"""Which fields may change when a run resumes, or differ from host to host."""

import copy
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from input_pipeline.support import is_path
from train.errors import RunError
from train.settings.fields import as_json, flatten, group_of
from train.tasks.import_paths import file_of, in_config
from train.tasks.orders import order_of

if TYPE_CHECKING:
    from train.tasks.base import Task

_FREE_TO_CHANGE: tuple[str, ...] = ("profile_step", "checkpoint_every", "eval_every", "log_every")
_FREE_TO_CHANGE += ("fsdp", "accumulation_steps", "cache_limit")  # they fit the same steps to another machine
_FREE_TO_CHANGE += ("num_epochs",)  # it counts through num_steps
_FREE_BEFORE_A_STEP: tuple[str, ...] = ("optimizer.learning_rate", "optimizer.rates.head", "optimizer.warmup")
_FREE_BEFORE_A_STEP += ("optimizer.weight_decay", "label_smoothing", "policy", "rand_augment")
_WHEN_ABSENT: dict[str, Any] = {"ema_decay": 0, "keep_best": None, "loss": None}  # as in a run of release 0.1
_WHEN_ABSENT |= {"policy": None, "mixup_alpha": 0, "cutmix_alpha": 0, "optimizer.matrices": []}
_WHEN_ABSENT |= {"photos.use_exif": None, "order": None, "optimizer.schedule": "cosine"}
_WHEN_ABSENT |= {"augment.alternate": False, "curriculum.easy": 0, "curriculum.intermediate": 0}
_WHEN_ABSENT |= {"ssm.pools": [], "backbone": "resnet", "probe": False, "pipeline.method": "bilinear"}

_log = logging.getLogger(__name__)


def _paths(config: ConfigDict, task: "type[Task]") -> tuple[str, ...]:
    """Data may move: the saved position checks its content."""
    paths = ("data_dir", *task.path_fields)
    return (*paths, "dataset") if is_path(config.dataset) else paths


def shared_by_hosts(config: ConfigDict, task: "type[Task]") -> dict[str, Any]:
    """All but the paths, which may differ from host to host."""
    paths = _paths(config, task)
    return {name: value for name, value in flatten(as_json(config)).items() if name not in paths}


def as_started(
    config: ConfigDict, saved: Mapping[str, Any] | None, flagged: Collection[str] = ()
) -> ConfigDict:
    """A run that began with a default that has changed since keeps the old one, under the same command."""
    if not saved:
        return config
    config = copy.deepcopy(config)

    def is_default(name: str) -> bool:
        return name in config and name not in flagged and not getattr(config.get_ref(name), "is_set", False)

    if is_default("edition") and saved.get("edition", 1) == 1:
        config.edition = 1  # release 0.1 had no other
    if config.task == "transfer" and is_default("backbone"):
        config.backbone = saved.get("backbone", "resnet")  # wherever its weights are now
    if "loss" not in saved and config.get("loss", "absent") is None:
        del config["loss"]  # or the labels might choose another than the run began with
    return config


def _compared(config: Mapping[str, Any]) -> dict[str, Any]:
    """A file that holds the model or the task may move to another folder."""
    fields = _WHEN_ABSENT | flatten(config)
    fields["order"] = order_of(fields)  # however it is spelt
    return fields | {name: Path(path).name for name, path in in_config(fields).items() if file_of(path)}


def check_resumable(saved: Mapping[str, Any], config: ConfigDict, task: "type[Task]") -> None:
    """Refuses any change that would make the rest of a run another experiment."""
    before, now = _compared(saved), _compared(as_json(config))
    before |= {name: None for name in now.keys() - before if group_of(name, ["model_args"])}
    before |= {"edition": 1} if "edition" in now and "edition" not in before else {}
    free = {*_FREE_TO_CHANGE, *task.free_fields, *_paths(config, task)}
    free |= set(() if before["num_steps"] else _FREE_BEFORE_A_STEP)
    if config.task == "transfer" and not Path(config.pretrained).expanduser().exists():
        free -= {"pretrained"}  # weights may move to a disk, but another name is other weights
    grew = now["num_steps"] > before["num_steps"]
    # A field that a later release added is absent from `before`, and is no change by the user.
    changes = [
        f"{name} was {value!r} and is now {now.get(name)!r}"
        for name, value in before.items()
        if value != now.get(name) and not group_of(name, free) and not (name == "num_steps" and grew)
    ]
    if changes:
        raise RunError(
            f"The workdir holds a run with another config: {'; '.join(changes)}. "
            "Restore the old values to resume it, or choose a new --workdir."
        )
    if grew and before["num_steps"]:
        _log.warning(
            "Warning: num_steps grew from %d to %d, which changes the learning-rate schedule.",
            before["num_steps"],
            now["num_steps"],
        )

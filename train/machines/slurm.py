"""What `srun` tells a task about its job and its GPUs."""

import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from train.errors import RunError

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_DEVICE_FILES = Path("/dev")


def has_several_tasks(environment: Mapping[str, str]) -> bool:
    """The step's variables are set by srun, and not in a batch script that runs just one process."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS", "1")
    return "SLURM_STEP_NODELIST" in environment and tasks != "1"


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Which of the GPUs that this task sees are its own, or None to leave that to JAX.

    JAX takes the one numbered SLURM_LOCALID, which is right only for one task a GPU with all in sight.
    """
    seen, tasks = _gpus_seen(environment), _tasks_on_this_node(environment)
    # Under mpirun, Slurm's tasks are its helpers, and not ours.
    if not (seen and tasks) or {"JAX_LOCAL_DEVICE_IDS", "OMPI_COMM_WORLD_SIZE"} & environment.keys():
        return None
    asked = re.search(r"\d+$", environment.get("SLURM_GPUS_PER_TASK", ""))  # such as 2, or a100:2
    on_node = max(int(environment.get("SLURM_GPUS_ON_NODE", 0)), seen)
    share = int(asked[0]) if asked else max(on_node // tasks, 1)
    if seen in (1, share):  # the others are hidden, or there are no others
        return list(range(seen))
    share = min(share, seen // tasks)  # the user may have hidden some
    if not share and _would_use_gpus(environment):
        raise RunError(
            f"This task sees {seen} GPUs and its node runs {tasks} tasks, so which are its own is unclear. "
            "Give srun --gpus-per-task or --gpu-bind=none, or set JAX_LOCAL_DEVICE_IDS."
        )
    first = int(environment["SLURM_LOCALID"]) * share
    return list(range(first, first + share)) or None


def _would_use_gpus(environment: Mapping[str, str]) -> bool:
    return environment.get("JAX_PLATFORMS") != "cpu" and bool(metadata.entry_points(group="jax_plugins"))


def _gpus_seen(environment: Mapping[str, str]) -> int:
    for name in _VISIBLE:
        if name in environment:
            listed = environment[name].split(",")
            return sum(each not in ("", "-1", "NoDevFiles") for each in listed)
    return len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))


def _tasks_on_this_node(environment: Mapping[str, str]) -> int:
    """Slurm writes 4, 4, 4 and 1 tasks as "4(x3),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return dict(enumerate(counts)).get(int(environment.get("SLURM_NODEID", 0)), 0)

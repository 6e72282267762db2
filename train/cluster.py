"""Joining the other processes of a run. Whether there are any is decided without the network."""

import importlib.util
import logging
import os
import re
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import jax

from train import hosts
from train.errors import RunError

# Saying what a long wait is for.


_SECONDS_UNANNOUNCED = 10
_T = TypeVar("_T")

_log = logging.getLogger(__name__)


def bar(**options: Any) -> Any:
    """It shows on the first process's terminal only, and not if the log is quiet."""
    from tqdm import tqdm

    is_wanted = hosts.is_first() and _log.isEnabledFor(logging.INFO)
    return tqdm(leave=False, dynamic_ncols=True, disable=None if is_wanted else True, **options)


def counted(items: Iterable[_T], what: str) -> Iterable[_T]:
    """With a bar, once they have taken a while."""
    form = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
    return bar(iterable=items, desc=what, bar_format=form, delay=_SECONDS_UNANNOUNCED)


# What `srun` tells a task about its job and its GPUs.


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


# Whether a TPU host is one of several, from its variables and device files.


def may_have_peers(environment: Mapping[str, str]) -> bool:
    """The first variable that speaks decides, so a user's setting for a process beats the host's."""
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu"):
        return False
    if environment.get("MEGASCALE_COORDINATOR_ADDRESS") and environment.get("MEGASCALE_NUM_SLICES") != "1":
        return True  # several slices, though each may be one host
    for bounds, addresses in (
        ("TPU_PROCESS_BOUNDS", "TPU_PROCESS_ADDRESSES"),
        ("TPU_HOST_BOUNDS", "TPU_WORKER_HOSTNAMES"),
    ):
        if set(environment.get(bounds, "").replace(" ", "").split(",")) == {"1"}:
            return False
        if listed := environment.get(addresses, "").strip(" ,"):
            return "," in listed
    # A TPU VM sets no variable. JAX then asks its metadata server, which lists one host or several.
    return "TPU_SKIP_MDS_QUERY" not in environment and _has_chips()


def _has_chips() -> bool:
    files = (*_DEVICE_FILES.glob("accel[0-9]*"), *_DEVICE_FILES.glob("vfio/[0-9]*"))
    return bool(files) and importlib.util.find_spec("libtpu") is not None


# Joining the other processes of a run. Whether there are any is decided without the network.


_LOOPBACK = ("127.", "localhost:", "[::1]:")
# A finished run has met at a barrier first. This bounds how long a failed process waits for the rest.
_SHUTDOWN_SECONDS = 30


def join(coordinator_address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Call it before JAX starts a backend."""
    options: dict[str, Any] = {}
    if (coordinator_address, num_processes, process_id) != (None, None, None):
        options = _by_hand(coordinator_address, num_processes, process_id)
    elif has_several_tasks(os.environ):
        options = {"local_device_ids": own_gpus(os.environ)}
    elif not may_have_peers(os.environ):
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from `stopping`
    # A program names its source files. Where hosts keep those in different folders, JAX 0.12's CPUs hang.
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    try:
        jax.distributed.initialize(shutdown_timeout_seconds=_SHUTDOWN_SECONDS, **options)
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"Could not join the other processes: {str(error).splitlines()[0]} Start the same command "
            "on every host, or give --coordinator_address, --num_processes and --process_id."
        ) from error
    jax.devices()  # now, as the processes wait only two minutes for one another's


def _by_hand(address: str | None, count: int | None, index: int | None) -> dict[str, Any]:
    if address is None or count is None or index is None:
        raise RunError("Give all three of --coordinator_address, --num_processes and --process_id, or none.")
    if not address.rpartition(":")[2].isdigit() or ":" not in address:
        raise RunError(
            f"--coordinator_address is process 0's HOST:PORT, such as 10.0.0.2:8476, not {address}."
        )
    if not 0 <= index < count:
        raise RunError(f"--process_id must be from 0 to {count - 1}, not {index}.")
    return {
        "coordinator_address": address,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
        # JAX would listen on every interface, even for a run that stays on this machine.
        "coordinator_bind_address": address if address.startswith(_LOOPBACK) else None,
    }


def log_topology() -> None:
    _log.info(
        "Topology: %d process(es) x %d device(s) of kind %s.",
        jax.process_count(),
        jax.local_device_count(),
        jax.devices()[0].device_kind,
    )

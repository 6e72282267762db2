"""The same command trains on one device, on one host with several devices, or on several hosts.

`batch_size` is the global batch size, and must be a multiple of the number of devices. Batch statistics and
mixup use the global batch, so the results do not depend on how the devices are spread over hosts.

Start the same command on every host. Cloud TPU and Slurm are detected from environment variables and device
files. Anywhere else, a run without the flags below is a single process, and makes no network call to look for
others.

**Cloud TPU.** The hosts of a slice find each other without flags. A host runs alone if it has
`TPU_PROCESS_BOUNDS=1,1,1` or `TPU_HOST_BOUNDS=1,1,1`, or a single address in `TPU_PROCESS_ADDRESSES` or
`TPU_WORKER_HOSTNAMES`. Kaggle's TPUs also run alone.

**Slurm.** Start the command with `srun`. Set `--cpus-per-task` to a node's cores divided by its tasks.
Otherwise Slurm gives each task one core, which must decode all of that task's images. The GPUs are divided as
follows:

- With `--ntasks-per-node=8 --gpus-per-node=8`, each task takes one GPU. With fewer tasks, each takes an equal
  number.
- With `--ntasks-per-node=1`, the task takes all of the job's GPUs on its node.
- With `--gpus-per-task=N`, each task takes its own N GPUs. Prefer `--gpus-per-node`, because this option
  hides the other tasks' GPUs, which often stops NCCL from reaching them.

`JAX_LOCAL_DEVICE_IDS=0,1` overrides these rules. Set it if you hide GPUs yourself and leave exactly one
task's number of them visible, because that looks the same as Slurm's own binding.

**Other clusters.** Pass `--coordinator_address`, `--num_processes` and `--process_id` on every host. The
address is that of process 0, such as `10.0.0.2:8476`.

**Several hosts.**

- The workdir must be on a shared disk or at a `gs://` address. Only process 0 writes logs and pictures.
- The hosts compare their configs and data at the start. A mismatch stops all of them, and so does a failure
  to load the data on any one.
- Each host can have its own cache, or all can share one. They wait until the slowest has prepared its data.
  To avoid preparing it on every host, write each split once with `Source.save`, and use the parent folder as
  `dataset`. That folder can be read-only, or in a bucket.
- If any host gets SIGTERM or Ctrl-C, all of them save the same step and exit.
- If a host dies without warning, the others end within two minutes, either with a message or aborted by JAX.
  Run the same command again, on any number of hosts, to resume from the last checkpoint.

**One run per workdir.** A second run in a workdir that is in use is rejected. On a disk, the run holds a file
lock. In a bucket, it holds a lease that it renews every 10 seconds, so a restart after a crash waits for up
to a minute. If a run loses contact for longer than that and another takes over, the first stops before it
saves again.

**Workdirs in a bucket.** The metrics in a bucket are updated at each checkpoint. Importing the train loop
sets `EPATH_USE_TF=0` unless that variable is already set, so that Orbax reaches the bucket through gcsfs
instead of TensorFlow.
"""

# This module joins the processes of a run, and shows progress bars on the first of them.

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

# The help for the flags that give the arguments of `join`.
FLAG_HELP = {
    "coordinator_address": "The `HOST:PORT` of process 0, for a run on several hosts. Give it together with "
    "`--num_processes` and `--process_id`. Cloud TPU and Slurm need none of the three.",
    "num_processes": "The total number of processes, over all hosts.",
    "process_id": "The index of this process, counting from 0.",
}

_LOOPBACK_PREFIXES = ("127.", "localhost:", "[::1]:")
# A finished run has met at a barrier first. This bounds how long a failed process waits for the rest.
_SHUTDOWN_SECONDS = 30
_VISIBLE_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_DEVICE_FILES = Path("/dev")
_BAR_DELAY_SECONDS = 10

_T = TypeVar("_T")

_log = logging.getLogger(__name__)


def join(coordinator_address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Connects this process to the others of its run, if there are any. Call it before JAX starts a backend.

    Give all three arguments, or none of them to detect Slurm and Cloud TPU.

    Args:
        coordinator_address: Process 0's HOST:PORT.
        num_processes: How many processes the run has.
        process_id: Which of them this is, counting from 0.

    Raises:
        RunError: If the arguments are incomplete or invalid, or the other processes cannot be reached.
    """
    options: dict[str, Any] = {}
    if (coordinator_address, num_processes, process_id) != (None, None, None):
        options = _options_from_flags(coordinator_address, num_processes, process_id)
    elif _is_one_of_several_slurm_tasks(os.environ):
        options = {"local_device_ids": _gpus_of_slurm_task(os.environ)}
    elif not _may_be_in_tpu_pod(os.environ):
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from StopRequests.
    # A program names its source files. Where hosts keep those in different folders, JAX 0.12's CPUs hang.
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    try:
        jax.distributed.initialize(shutdown_timeout_seconds=_SHUTDOWN_SECONDS, **options)
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"Could not join the other processes: {str(error).splitlines()[0]} Start the same command "
            "on every host, or give --coordinator_address, --num_processes and --process_id."
        ) from error
    jax.devices()  # Start the backend at once: the processes wait only two minutes for each other's devices.


def log_topology() -> None:
    _log.info(
        "Topology: %d process(es) x %d device(s) of kind %s.",
        jax.process_count(),
        jax.local_device_count(),
        jax.devices()[0].device_kind,
    )


def progress_bar(**options: Any) -> Any:
    """Returns a tqdm bar that shows only on the first process's terminal, and only if INFO is logged."""
    from tqdm import tqdm  # A command with a mistyped flag need not wait for this import.

    is_wanted = hosts.is_first() and _log.isEnabledFor(logging.INFO)
    return tqdm(leave=False, dynamic_ncols=True, disable=None if is_wanted else True, **options)


def with_progress(items: Iterable[_T], what: str) -> Iterable[_T]:
    """Iterates over `items`, and shows a progress bar labelled `what` once that has taken a while."""
    bar_format = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
    return progress_bar(iterable=items, desc=what, bar_format=bar_format, delay=_BAR_DELAY_SECONDS)


def _options_from_flags(address: str | None, count: int | None, index: int | None) -> dict[str, Any]:
    if address is None or count is None or index is None:
        raise RunError("Give all three of --coordinator_address, --num_processes and --process_id, or none.")
    _, colon, port = address.rpartition(":")
    if not (colon and port.isdigit()):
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
        "coordinator_bind_address": address if address.startswith(_LOOPBACK_PREFIXES) else None,
    }


def _is_one_of_several_slurm_tasks(environment: Mapping[str, str]) -> bool:
    # Only srun sets the step's variables. A batch script that runs just one process does not have them.
    tasks = environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS", "1")
    return "SLURM_STEP_NODELIST" in environment and tasks != "1"


def _gpus_of_slurm_task(environment: Mapping[str, str]) -> list[int] | None:
    """Returns which of the visible GPUs belong to this task, or None to leave that choice to JAX.

    JAX takes the GPU numbered SLURM_LOCALID, which is right only if each task has one and all are visible.
    """
    visible = _count_visible_gpus(environment)
    tasks = _count_tasks_on_node(environment)
    # Under mpirun, Slurm's tasks are MPI's own daemons instead of the run's processes.
    if not (visible and tasks) or {"JAX_LOCAL_DEVICE_IDS", "OMPI_COMM_WORLD_SIZE"} & environment.keys():
        return None
    requested = re.search(r"\d+$", environment.get("SLURM_GPUS_PER_TASK", ""))  # Such as "2" or "a100:2".
    on_node = max(int(environment.get("SLURM_GPUS_ON_NODE", 0)), visible)
    per_task = int(requested[0]) if requested else max(on_node // tasks, 1)
    if visible in (1, per_task):  # The other tasks' GPUs are hidden, or there are none.
        return list(range(visible))
    per_task = min(per_task, visible // tasks)  # The user may have hidden some.
    if not per_task and _would_use_gpus(environment):
        raise RunError(
            f"This task sees {visible} GPUs and its node runs {tasks} tasks, so which are its own is "
            "unclear. Give srun --gpus-per-node and --gpu-bind=none, or set JAX_LOCAL_DEVICE_IDS."
        )
    first = int(environment["SLURM_LOCALID"]) * per_task
    return list(range(first, first + per_task)) or None


def _would_use_gpus(environment: Mapping[str, str]) -> bool:
    return environment.get("JAX_PLATFORMS") != "cpu" and bool(metadata.entry_points(group="jax_plugins"))


def _count_visible_gpus(environment: Mapping[str, str]) -> int:
    for name in _VISIBLE_GPU_VARIABLES:
        if name in environment:
            return sum(gpu not in ("", "-1", "NoDevFiles") for gpu in environment[name].split(","))
    return len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))


def _count_tasks_on_node(environment: Mapping[str, str]) -> int:
    # Slurm writes nodes of 4, 4, 4 and 1 tasks as "4(x3),1".
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = int(environment.get("SLURM_NODEID", 0))
    return counts[node] if 0 <= node < len(counts) else 0


def _may_be_in_tpu_pod(environment: Mapping[str, str]) -> bool:
    """Returns whether this may be one of several TPU hosts.

    The first variable that answers the question decides, so a user's setting for a process overrides the
    host's.
    """
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu"):
        return False
    if environment.get("MEGASCALE_COORDINATOR_ADDRESS") and environment.get("MEGASCALE_NUM_SLICES") != "1":
        return True  # There are several slices, though each may be one host.
    for bounds, addresses in (
        ("TPU_PROCESS_BOUNDS", "TPU_PROCESS_ADDRESSES"),
        ("TPU_HOST_BOUNDS", "TPU_WORKER_HOSTNAMES"),
    ):
        if set(environment.get(bounds, "").replace(" ", "").split(",")) == {"1"}:
            return False
        if listed := environment.get(addresses, "").strip(" ,"):
            return "," in listed
    # A TPU VM sets no variable. JAX then asks its metadata server, which lists one host or several.
    return "TPU_SKIP_MDS_QUERY" not in environment and _has_tpu_chips()


def _has_tpu_chips() -> bool:
    files = (*_DEVICE_FILES.glob("accel[0-9]*"), *_DEVICE_FILES.glob("vfio/[0-9]*"))
    return bool(files) and importlib.util.find_spec("libtpu") is not None

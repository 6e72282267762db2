"""Joining the other processes of a run. Whether there are any is decided without the network."""

import importlib.util
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from train.errors import RunError

_TPU_VARIABLES = ("TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES", "MEGASCALE_COORDINATOR_ADDRESS")
_TPU_DEVICES = ("/dev/accel0", "/dev/vfio/0")
_LOOPBACK = ("127.", "localhost:", "[::1]:")
# A finished run has met at a barrier first. This bounds how long a failed process waits for the rest.
_SHUTDOWN_SECONDS = 30

_log = logging.getLogger(__name__)


def detect(environment: Mapping[str, str]) -> str | None:
    """The kind of cluster that this process was started in, if any."""
    # The step's nodes are set by srun, and not in a batch script that runs just one process.
    if "SLURM_STEP_NODELIST" in environment and environment.get("SLURM_NTASKS", "1") != "1":
        return "Slurm"
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu"):
        return None
    if any(environment.get(name, "localhost") not in ("", "localhost") for name in _TPU_VARIABLES):
        return "Cloud TPU"
    # A TPU VM sets no variable. These tell JAX to use one host's chips alone.
    alone = "TPU_SKIP_MDS_QUERY" in environment or environment.get("TPU_PROCESS_BOUNDS") == "1,1,1"
    return "Cloud TPU" if not alone and _has_tpu_chips() else None


def _has_tpu_chips() -> bool:
    return importlib.util.find_spec("libtpu") is not None and any(
        Path(each).exists() for each in _TPU_DEVICES
    )


def join(coordinator_address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Call it before JAX starts a backend."""
    options: dict[str, Any] = {}
    if (coordinator_address, num_processes, process_id) != (None, None, None):
        options = _by_hand(coordinator_address, num_processes, process_id)
    elif not detect(os.environ):
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from `stopping`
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

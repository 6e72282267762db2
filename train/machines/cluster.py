"""Joining the other processes of a run. Whether there are any is decided without the network."""

import logging
import os
from typing import Any

import jax

from train.errors import RunError
from train.machines import slurm, tpu

_LOOPBACK = ("127.", "localhost:", "[::1]:")
# A finished run has met at a barrier first. This bounds how long a failed process waits for the rest.
_SHUTDOWN_SECONDS = 30

_log = logging.getLogger(__name__)


def join(coordinator_address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Call it before JAX starts a backend."""
    options: dict[str, Any] = {}
    if (coordinator_address, num_processes, process_id) != (None, None, None):
        options = _by_hand(coordinator_address, num_processes, process_id)
    elif slurm.has_several_tasks(os.environ):
        options = {"local_device_ids": slurm.own_gpus(os.environ)}
    elif not tpu.may_have_peers(os.environ):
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

"""Whether a TPU host is one of several, from its variables and device files."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

_DEVICE_FILES = Path("/dev")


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

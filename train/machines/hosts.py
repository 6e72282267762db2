"""What the processes of a run tell one another. Every process must make the same calls in order.

It goes through the coordinator, not the devices, whose collectives time out during a slow download.
"""

import contextlib
import importlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from train.errors import RunError

_PATIENCE_MS = 48 * 3600 * 1000  # a process that dies is noticed by its heartbeat, long before
_GRACE_MS = 15_000
_ROUNDS = itertools.count()


def is_first() -> bool:
    """Only the first process writes logs, pictures and results."""
    return jax.process_index() == 0


def gather(value: Any = None) -> list[Any]:
    """Every process's `value`, which must suit JSON. It waits for them all."""
    if not jax.distributed.is_initialized():
        return [value]
    client, key = _coordinator(), f"train/{next(_ROUNDS)}"
    client.key_value_set(f"{key}/{jax.process_index()}", json.dumps(value))
    client.wait_at_barrier(key, _PATIENCE_MS)
    values = dict(client.key_value_dir_get(f"{key}/"))
    return [json.loads(values[f"{key}/{index}"]) for index in range(jax.process_count())]


def _coordinator() -> Any:
    """JAX has no public key-value store. Orbax uses this one too."""
    try:
        client: Any = importlib.import_module("jax._src.distributed").global_state.client
        for method in ("key_value_set", "key_value_dir_get", "wait_at_barrier"):
            getattr(client, method)
    except (ImportError, AttributeError) as error:
        raise RunError(
            f"JAX {jax.__version__} has moved the coordinator that several processes need ({error}). "
            "Upgrade flax-input-pipeline, or run: pip install 'jax<=0.12.1'"
        ) from error
    return client


@contextlib.contextmanager
def together() -> Iterator[None]:
    """All leave the block at once. An error in one process is an error in every one."""
    try:
        yield
    except Exception as error:
        gather(str(error) or repr(error))
        raise
    for index, fault in enumerate(gather()):
        if fault:
            raise RunError(f"Process {index} stopped: {fault}")


def all_have_failed() -> bool:
    """For a process that has failed: whether the others say the same within a few seconds."""
    if jax.distributed.is_initialized():
        try:
            _coordinator().wait_at_barrier("train/failed", _GRACE_MS)
        except (RuntimeError, RunError):
            return False
    return True


def from_first(compute: Callable[[], Any]) -> Any:
    with together():
        value = compute() if is_first() else None
    return gather(value)[0]


def agree(fingerprint: Mapping[str, Any]) -> None:
    """Stops every process unless all have the same `fingerprint`."""
    first, *others = gather(fingerprint)
    for index, other in enumerate(others, 1):
        differences = [
            f"{name} is {first.get(name)!r} on process 0 and {other.get(name)!r} on process {index}"
            for name in {**first, **other}
            if first.get(name) != other.get(name)
        ]
        if differences:
            raise RunError(
                f"The processes disagree: {'; '.join(differences)}. Give each the same command and data."
            )

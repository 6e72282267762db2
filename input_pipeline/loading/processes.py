"""Passes small messages between JAX's processes, so that none waits forever for one that has failed.

Every process must make the same calls in the same order. Messages go through JAX's coordinator instead of
the devices, whose collectives would time out while one process waits for a disk or a bucket.
"""

import contextlib
import importlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import jax

from input_pipeline.schema import DataError

_TIMEOUT_MS = 48 * 3600 * 1000  # The heartbeat notices a dead process long before this.
_NUMBERS = itertools.count()


class OtherProcessError(DataError):
    """Another process has failed, and has told this one why."""


def gather(value: Any = None) -> list[Any]:
    """Waits for all processes, and returns the `value` of each. The value must be serializable as JSON.

    Raises:
        OtherProcessError: If a process has instead left `failing_together` with an error.
    """
    messages = exchange({"value": value})
    for index, message in enumerate(messages):
        if "error" in message:
            raise OtherProcessError(f"Process {index} stopped: {message['error']}")
    return [message["value"] for message in messages]


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Makes all processes leave the block at once. If one raises, the others do at their next `gather`."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise ValueError("Several processes need JAX's coordinator. Call jax.distributed.initialize() first.")
    try:
        yield
    except OtherProcessError:
        raise
    except BaseException as error:
        exchange({"error": f"{type(error).__name__}: {error}"})
        raise
    gather()


def coordinator() -> Any:
    """Returns the client of JAX's distributed key-value store, which `exchange` uses.

    The client is private to JAX, which has no public one. Call `jax.distributed.initialize()` first.

    Raises:
        DataError: If the client is not where this release expects JAX to keep it.
    """
    try:
        client: Any = importlib.import_module("jax._src.distributed").global_state.client
        for method in ("key_value_set", "blocking_key_value_get", "key_value_delete", "wait_at_barrier"):
            getattr(client, method)
    except (ImportError, AttributeError) as error:
        raise DataError(
            f"JAX {jax.__version__} has moved the coordinator that several processes need ({error}). "
            "Upgrade flax-input-pipeline, or run: pip install 'jax<=0.12.1'"
        ) from error
    return client


def exchange(message: Any = None) -> list[Any]:
    """Waits for all of JAX's processes, and returns the message that each one gave.

    Every process must make the same calls in the same order. The messages go through JAX's coordinator and
    not through the devices, so a process may wait up to 48 hours for the others.

    Args:
        message: A small value that can be written as JSON.

    Returns:
        A list of the messages, by process index. If `jax.distributed` is not initialized, it is `[message]`.
    """
    if not jax.distributed.is_initialized():
        return [message]
    client = coordinator()
    text = json.dumps(message)  # If this fails, the round must still be open for the error.
    number = next(_NUMBERS)
    key = f"input_pipeline/{number}"
    # Process 0 collects the messages, and deletes those of the previous round.
    if jax.process_index():
        client.key_value_set(f"{key}/{jax.process_index()}", text)
        return json.loads(client.blocking_key_value_get(f"{key}/all", _TIMEOUT_MS))
    others = (client.blocking_key_value_get(f"{key}/{n}", _TIMEOUT_MS) for n in range(1, jax.process_count()))
    messages = [json.loads(each) for each in (text, *others)]
    client.key_value_set(f"{key}/all", json.dumps(messages))
    client.key_value_delete(f"input_pipeline/{number - 1}/")
    return messages

"""Keeps two runs out of one workdir, where they would interleave their checkpoints.

On a disk, that takes a file lock. A bucket has no locks, so there a run holds a lease, which it renews while
it lives. Leases are numbered files, and the highest one counts. Only one writer can create a file, so two
runs that find the same expired lease cannot both take over from it.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from input_pipeline import DataError, support
from input_pipeline.support import AnyPath
from train import hosts
from train.errors import RunError

LEASES = ".lease"

_LEASE_SECONDS, _SECONDS_BETWEEN_RENEWALS, _SECONDS_BETWEEN_POLLS = 60, 10, 2
_ADVICE = "Stop it, or choose a new --workdir."

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def claim(folder: AnyPath) -> Iterator[Callable[[], None]]:
    """Claims a workdir for the block. Every process must call it.

    Yields:
        A function to call before writing. It raises RunError if another run has taken the workdir over.

    Raises:
        RunError: If another run is using the workdir, or the processes do not share it.
    """
    lease = None
    with contextlib.ExitStack() as held:
        with hosts.together():
            if hosts.is_first() and isinstance(folder, Path):
                held.enter_context(_lock(folder))
            elif hosts.is_first():
                lease = held.enter_context(contextlib.closing(_Lease(folder)))
        with hosts.together():
            if isinstance(folder, Path) and not (hosts.is_first() or (folder / ".lock").exists()):
                raise RunError(f"{folder} is not process 0's workdir. Use a shared disk, or a gs:// path.")
        yield lease.check if lease else lambda: None


def _lock(folder: Path) -> contextlib.AbstractContextManager[Any]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise RunError(f"Another run is using {folder}. {_ADVICE}") from None


class _Lease:
    """A lease on a workdir in a bucket. A thread renews it until it is closed."""

    def __init__(self, workdir: AnyPath) -> None:
        self._workdir, self._folder = workdir, workdir / LEASES
        self._holder = {"host": socket.gethostname(), "process": os.getpid(), "id": uuid.uuid4().hex}
        earlier = self._numbers()
        if earlier:
            self._wait_until_expired(max(earlier))
        self._number = max(earlier, default=0) + 1
        with contextlib.suppress(FileExistsError):  # The file may still be ours, if a reply was lost.
            self._write(time.time() + _LEASE_SECONDS, replace=False)
        holder = self._read(self._number)
        if holder.get("id") != self._holder["id"] or self._is_superseded():
            raise self._in_use(holder)
        with contextlib.suppress(DataError):
            for number in earlier:
                support.remove_file(self._folder / str(number))
        self._is_closed = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="lease", daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Raises RunError if another run has taken over, as it may after this one was cut off or paused."""
        if self._is_superseded():
            raise RunError(
                f"Another run took over {self._workdir} while this one was out of contact, so this one stops."
            )

    def close(self) -> None:
        """Ends the lease at once. If the bucket does not answer, it is left to expire."""
        self._is_closed.set()
        self._renewer.join(_SECONDS_BETWEEN_RENEWALS)

    def _renew(self) -> None:
        while not self._is_closed.wait(_SECONDS_BETWEEN_RENEWALS):
            with contextlib.suppress(DataError):  # `check` finds out whether that has cost the lease.
                self._write(time.time() + _LEASE_SECONDS)
        with contextlib.suppress(DataError):
            self._write(expires=0)

    def _wait_until_expired(self, number: int) -> None:
        """Returns once a lease has run out. Raises RunError if its holder renews it meanwhile."""
        lease = self._read(number)
        seconds = min(lease.get("expires", 0) - time.time(), _LEASE_SECONDS)
        if seconds > 0:
            message = "A run on %s holds %s. If it has died, this one takes over in %.0f seconds."
            _log.info(message, lease.get("host"), self._workdir, seconds)
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(_SECONDS_BETWEEN_POLLS)
            expires = self._read(number).get("expires", 0)
            if not expires:
                return
            if expires != lease["expires"]:
                raise self._in_use(lease)

    def _in_use(self, lease: dict[str, Any]) -> RunError:
        holder = f"process {lease.get('process')} on {lease.get('host')}"
        return RunError(f"Another run ({holder}) is using {self._workdir}. {_ADVICE}")

    def _numbers(self) -> list[int]:
        return [int(name) for name in support.names_in(self._folder) if name.isdecimal()]

    def _is_superseded(self) -> bool:
        return max(self._numbers(), default=0) > self._number

    def _read(self, number: int) -> dict[str, Any]:
        return json.loads(support.read_file(self._folder / str(number)) or b"{}")

    def _write(self, expires: float, *, replace: bool = True) -> None:
        content = json.dumps(self._holder | {"expires": expires}).encode()
        support.write_file(self._folder / str(self._number), content, replace=replace)

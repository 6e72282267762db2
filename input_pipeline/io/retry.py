"""One retry policy covers every request to a bucket. Downloads and Beam's tasks use it too.

| Failure | The request is tried |
|---|---|
| The service is busy: HTTP status 408, 429, or 5xx other than 501 | For ten minutes |
| A request stalls or is cut off | For ten minutes |
| The bytes arrive, but have the wrong length or checksum | Eight times |
| The object is missing, or access is denied | Three times |
| The bucket or host has never answered | Three times |

The pause between tries doubles from 0.05 seconds to 8 seconds, with random jitter. A wait of more than 10
seconds logs a warning. While the service is busy, the process also halves its limit on open requests, down to
8. Each success raises the limit by one again.

When the retries run out, a `DataError` names the object. If you ask an iterator for its next batch after
that, it continues from the same step. A training run saves a checkpoint before it stops.

A version 1 store has no checksums for byte ranges. When it is streamed, bytes that were altered in transit
are used, and may stay in the cache.

Ctrl-C ends any wait for a byte range, and any pause between tries. If a listing, an upload or the download of
a whole file is hanging on another thread, press Ctrl-C again.
"""

import enum
import http.client
import logging
import math
import random
import re
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from http import HTTPStatus
from typing import TypeVar

from input_pipeline.io import resources

T = TypeVar("T")

PATIENCE_SECONDS = 600  # Cloud Storage and S3 take minutes to scale up for a new load.

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.05, 8  # The pause doubles after each failure.
_MIN_TRIES, _TRIES_FOR_WRONG_BYTES = 3, 8
_SECONDS_BEFORE_WARNING, _SECONDS_BETWEEN_WARNINGS = 10, 60

# These say that the request is at fault, and not the network.
_REQUEST_ERRORS = (
    *(FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError),
    *(AttributeError, ImportError, LookupError, NotImplementedError, TypeError, ValueError),
)
_CREDENTIALS_ERROR = re.compile("Credential|Token|RefreshError|Authentication")  # in the name of its class
_SLOW_UPLOAD = re.compile(r"\(RequestTimeout\)")  # S3 gives it the status 400.
_STATUS_IN_TEXT = re.compile(r"status code: (\d{3})")  # obstore gives the status only in its message.

_jitter = random.SystemRandom()  # It leaves the user's random state alone, and differs between hosts.
_last_warning = -math.inf

_log = logging.getLogger(__name__)


class WrongBytesError(Exception):
    """A response had the wrong length or checksum. Another try may succeed."""


class Failure(enum.Enum):
    """The kinds of failure that the policy distinguishes."""

    BUSY = enum.auto()
    CONNECTION = enum.auto()
    WRONG_BYTES = enum.auto()
    REFUSED = enum.auto()

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, WrongBytesError):
            return cls.WRONG_BYTES
        if _CREDENTIALS_ERROR.search(type(error).__name__):
            return cls.REFUSED
        if _SLOW_UPLOAD.search(f"{error} {error.__cause__}"):
            return cls.CONNECTION
        status = status_of(error)
        if status is not None:
            is_busy = status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
            return cls.BUSY if is_busy and status != HTTPStatus.NOT_IMPLEMENTED else cls.REFUSED
        # fsspec reports an HTTP host that is down as a missing file.
        if isinstance(error.__cause__, OSError):
            return cls.of(error.__cause__)
        return cls.REFUSED if isinstance(error, _REQUEST_ERRORS) else cls.CONNECTION


def status_of(error: BaseException | None) -> int | None:
    """Returns the HTTP status behind an error, or None. Each provider's client keeps it in another place."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        candidates = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:  # aiohttp, Azure, gcsfs, and requests or httpx
        candidates = [
            getattr(error, name) for name in ("status", "status_code", "code") if name in vars(error)
        ]
        candidates.append(getattr(response, "status_code", None))
    candidates += _STATUS_IN_TEXT.findall(str(error))
    if str(error).startswith("Forbidden"):  # gcsfs
        candidates.append(HTTPStatus.FORBIDDEN)
    for candidate in candidates:
        if isinstance(candidate, int | str) and re.fullmatch(r"[345]\d\d", f"{candidate}"):
            return int(candidate)
    return status_of(error.__cause__)


class Retries:
    """Counts the consecutive failures of one request, and decides whether and when it is tried again.

    Args:
        subject: What is being requested. A long wait logs a warning that names it.
    """

    def __init__(self, subject: object) -> None:
        self._subject = subject
        self.failures, self.first_failure = 0, 0.0

    def pause_after(self, error: BaseException, *, is_patient: bool = True) -> float | None:
        """Records a failure, and returns the seconds to wait before the next try, or None to give up.

        Args:
            error: The failure.
            is_patient: Whether a busy service or a failed connection is worth ten minutes.
        """
        self.failures += 1
        if self.failures == 1:
            self.first_failure = time.monotonic()
        failure, seconds = Failure.of(error), time.monotonic() - self.first_failure
        if is_patient and failure in (Failure.BUSY, Failure.CONNECTION) and seconds < PATIENCE_SECONDS:
            if seconds > _SECONDS_BEFORE_WARNING:
                self._warn(error)
        elif self.failures >= (_TRIES_FOR_WRONG_BYTES if failure is Failure.WRONG_BYTES else _MIN_TRIES):
            return None
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(self.failures - 1, 32), _MAX_PAUSE_SECONDS)
        return pause * (0.5 + _jitter.random())

    def _warn(self, error: BaseException) -> None:
        global _last_warning
        if time.monotonic() - _last_warning > _SECONDS_BETWEEN_WARNINGS:
            _last_warning = time.monotonic()
            message = "Waiting for %s (%s). It is tried for up to %d minutes."
            _log.warning(message, self._subject, describe(error), PATIENCE_SECONDS // 60)


def with_retries(
    call: Callable[[], T],
    subject: object,
    *,
    only: type[Exception] = Exception,
    is_patient: Callable[[Exception], bool] = lambda _: True,
) -> T:
    """Calls a function under the retry policy, and returns its result or raises its last error.

    Args:
        call: Makes one try.
        subject: What is being requested, for messages.
        only: The errors to retry. Give it if `call` has already retried the others.
        is_patient: Returns the `is_patient` argument of `Retries.pause_after` for a failure.
    """
    retries = Retries(subject)
    while True:
        try:
            return call()
        except CancelledError:
            raise
        except only as error:
            pause = retries.pause_after(error, is_patient=is_patient(error))
            if pause is None:
                raise
        resources.sleep(pause)


def describe(error: BaseException) -> str:
    """Returns a failure in a few words. A client's own message may run to pages."""
    status = status_of(error)
    if status:
        words = f"HTTP status {status} {http.client.responses.get(status, '')}".strip()
        is_explained = status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        reason = str(error).partition("Debug source")[0].strip().rpartition("\n")[2][-200:].strip(". ")
        return f"{words} ({reason})" if is_explained and reason else words
    if isinstance(error.__cause__, OSError):
        return describe(error.__cause__)
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__

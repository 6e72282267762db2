"""Getting one file over HTTP: patiently while bytes come, and from where the last try stopped."""

import hashlib
import time
from http import HTTPStatus
from pathlib import Path

from input_pipeline.base.packages import require
from input_pipeline.base.parallel import progress_bar

_CONNECT_SECONDS = 5
# A server that has sent nothing yet may be no server at all. One that has is worth waiting for.
_SILENCE_SECONDS, _PATIENT_SILENCE_SECONDS = 20, 60
_TRIES, _PATIENT_TRIES = 3, 8  # in a row that bring nothing new
_FIRST_PAUSE_SECONDS = 0.5  # it doubles
_BYTES_PER_READ = 1 << 20


class FetchError(Exception):
    """It says what went wrong. `passing` is whether another try could do better."""

    def __init__(self, fault: str, *, passing: bool = True) -> None:
        super().__init__(fault)
        self.passing = passing


def fetch(url: str, sha256: str, partial: Path) -> None:
    """Makes `partial` the whole file. If that fails, it keeps what has arrived, for the next call."""
    for _ in range(_TRIES):
        _complete(url, partial)
        with partial.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == sha256:
                return
        partial.unlink()
    raise FetchError("what arrived does not match the publisher's checksum")


def _complete(url: str, partial: Path) -> None:
    partial.touch()
    at_first = most = partial.stat().st_size
    failures = 0
    while True:
        try:
            return _get_rest(url, partial, _PATIENT_SILENCE_SECONDS if most > at_first else _SILENCE_SECONDS)
        except FetchError as error:
            size = partial.stat().st_size
            failures, most = (0, size) if size > most else (failures + 1, most)
            if failures >= (_PATIENT_TRIES if most > at_first else _TRIES if error.passing else 0):
                raise
        time.sleep(_FIRST_PAUSE_SECONDS * (2**failures - 1))


def _get_rest(url: str, partial: Path, silence: float) -> None:
    requests, faults, start = require("requests"), require("urllib3").exceptions, partial.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        with requests.get(url, headers=headers, stream=True, timeout=(_CONNECT_SECONDS, silence)) as answer:
            if (status := answer.status_code) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # there is no more, and the checksum will say whether that is all
            if not answer.ok:
                raise FetchError(f"HTTP status {status}", passing=status >= 500 or status in (408, 429))
            start = start if status == HTTPStatus.PARTIAL_CONTENT else 0  # a server may ignore the range
            size = answer.raw.length_remaining and start + answer.raw.length_remaining
            bar = progress_bar(url.rpartition("/")[2], size, unit="B", unit_scale=True, initial=start)
            with bar, partial.open("ab" if start else "wb") as file:
                while data := answer.raw.read1(_BYTES_PER_READ):
                    bar.update(file.write(data))
    except requests.ConnectTimeout:
        raise FetchError(f"no answer in {_CONNECT_SECONDS} seconds", passing=False) from None
    except (requests.Timeout, faults.TimeoutError):
        raise FetchError(f"no answer in {silence} seconds", passing=False) from None
    except (requests.exceptions.InvalidSchema, requests.exceptions.MissingSchema):
        raise FetchError("the address must start with http:// or https://", passing=False) from None
    except (requests.RequestException, faults.HTTPError):
        raise FetchError("the connection failed or was cut off") from None

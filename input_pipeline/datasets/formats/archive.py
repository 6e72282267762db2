"""A zip or tar of any other format. It is unpacked once, into the cache."""

import dataclasses
import json
import logging
import shutil
from pathlib import Path

import filelock

from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import cache_folder
from input_pipeline.base.hashing import digest_of
from input_pipeline.datasets.dataset import Request
from input_pipeline.datasets.patterns import ARCHIVES, LISTS, bare_name
from input_pipeline.datasets.photo_files import MAY_PASS, stamp_of
from input_pipeline.datasets.preparing import READER_VERSION
from input_pipeline.datasets.unpacking import unpack

_RECORD = "unpacked.json"

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Request | None:
    listing = request.listing
    files = [listing.root / x for x in listing.with_suffix(ARCHIVES)] if listing else request.files(ARCHIVES)
    if not files or (listing and listing.photos):
        return None
    if listing and listing.root.is_relative_to(cache_folder() / "unpacked"):
        raise DataError(f"{files[0]} lies too deep among archives to be unpacked. Load it by that path.")
    if len(files) > 1 or (listing and listing.with_suffix(LISTS)):
        listed = ", ".join(map(str, files[:10]))
        raise DataError(
            f"{request.name} holds archives: {listed}. Load one by its path, or unpack them there."
        )
    return _unpacked(files[0], request)


def _unpacked(archive: Path, request: Request) -> Request:
    name, stamp = bare_name(archive).strip(".") or "archive", stamp_of([str(archive)])
    home = cache_folder() / "unpacked" / name / digest_of(str(archive), READER_VERSION, request.encoding)[:16]
    home.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{home}.lock"):
        try:
            record = json.loads((home / _RECORD).read_bytes())
        except (OSError, ValueError):
            record = {}
        may_pass = any(fault.endswith(MAY_PASS) for fault in record.get("faults", ()))
        if may_pass or record.get("stamp") != stamp or not (home / name).is_dir():
            shutil.rmtree(home, ignore_errors=True)
            _log.info("Unpacking %s in %s", archive, home)
            try:
                record = {"stamp": stamp, "faults": unpack(archive, home / name, request.encoding)}
            except BaseException:
                shutil.rmtree(home, ignore_errors=True)
                raise
            (home / _RECORD).write_text(json.dumps(record))
    if faults := record["faults"]:
        if not request.options.skip_bad_files:
            listed = "".join(f"\n  {fault}" for fault in faults)
            raise DataError(
                f"Not all of {archive} can be unpacked. Fetch it again, or pass skip_bad_files=True:{listed}"
            )
        _log.warning(
            "%s: left out %d member(s) that cannot be unpacked, such as %s", archive, len(faults), faults[0]
        )
    return dataclasses.replace(request, name=str(home / name), path=home / name)

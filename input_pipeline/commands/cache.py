"""Listing and clearing what is kept in the cache folder."""

import contextlib
import os
import shutil
from argparse import Namespace
from pathlib import Path

import filelock

from input_pipeline.base.errors import unknown_name
from input_pipeline.base.folders import cache_folder, matching


def cache(args: Namespace) -> None:
    """list the cache, or clear a data set's stores or all of it"""
    root = cache_folder()
    # Only our own folders: the cache may have been pointed at one that holds other things.
    entries = [
        each
        for pattern in ("stores/*/*", "downloads/*", "unpacked/*/*", "buckets/*/*")
        for each in matching(root, pattern)
    ]
    names = {each: each.relative_to(root).parts[1] for each in entries if each.is_dir()}
    if args.name and args.name not in names.values():
        raise unknown_name("data set in the cache", args.name, dict.fromkeys(names.values()))
    if args.action == "clear" and not (args.name or args.all):
        raise ValueError("Name the data set to clear, or pass --all.")
    print(f"The cache is {root}" if names else f"The cache is {root}, and is empty.")
    doing = "Removing " if args.action == "clear" else ""
    for folder in (each for each, name in names.items() if args.name in (None, name)):
        print(f"{doing}{size_on_disk(folder):>10}  {folder.relative_to(root)}")
        if args.action == "clear":
            with filelock.FileLock(f"{folder}.lock"):  # it may be being written
                shutil.rmtree(folder, ignore_errors=True)


def size_on_disk(folder: Path) -> str:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # it may be being written
                size += Path(parent, name).stat().st_size
    return next(
        f"{size / 1000**n:.1f} {unit}"
        for n, unit in ((3, "GB"), (2, "MB"), (1, "kB"))
        if size >= 1000**n or n == 1
    )

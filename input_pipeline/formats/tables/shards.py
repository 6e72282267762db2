"""Groups the files of a format that holds its own images, such as Parquet, into a table for each split."""

import collections
import itertools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from input_pipeline.formats.dataset import Request
from input_pipeline.formats.leftovers import leftovers, refusal
from input_pipeline.formats.split_names import HUB_SHARD, files_by_split, named_splits, train_beside
from input_pipeline.formats.tables.columns import with_split_columns
from input_pipeline.formats.tables.table import Table
from input_pipeline.formats.tables.tables import Tables
from input_pipeline.formats.templates import Template, any_of, escaped
from input_pipeline.schema import AmbiguityError, DataError

_MAX_FIGURES = 8  # So few images beside the shards may be a README's figures.
_MAX_DATASETS_SHOWN = 8


def may_be_the_data(request: Request, files: Sequence[Path]) -> bool:
    """Returns whether these files, and not the images around them, may be the data.

    `check_accounted_for` later checks the files that this leaves over.
    """
    images = request.listing.photos if request.listing and not request.templates else []
    return bool(files) and (_has_hub_shard(files) or len(images) <= _MAX_FIGURES)


def sharded(
    form: str,
    files: Sequence[Path],
    request: Request,
    table: Callable[[list[Path]], Table],
    declared: Mapping[str, list[Path]] | None = None,
) -> Tables:
    """Returns the data set that some shards make up.

    Args:
        form: The format's name, such as "Parquet".
        files: The shards.
        request: `load`'s arguments.
        table: Makes the table of some shards.
        declared: Each split's shards, if the data set's own metadata lists them.

    Raises:
        DataError: If a shard is missing, or if the folder holds other data too.
    """
    splits = declared or split_files(files, request)
    if request.listing or re.search(r"[*?]", request.name):  # Braces select only some shards on purpose.
        _check_no_missing_shards([file for shards in splits.values() for file in shards])
    if not declared:
        check_accounted_for(form, files, request)
    tables = with_split_columns({split: table(shards) for split, shards in splits.items()}, request)
    train_shards = train_beside(files[0]) if len(tables) == 1 and not request.listing else []
    return Tables(form, tables, request, table(train_shards) if train_shards else None)


def split_files(files: Sequence[Path], request: Request) -> dict[str, list[Path]]:
    """Returns each split's files, by the user's `splits` or `files` argument, or else by the files' names.

    Raises:
        DataError: If a pattern matches no file, a file is in no split, or there are several data sets.
        ValueError: If `splits` gives patterns, but the path is not a folder.
    """
    if not (listing := request.listing):
        if request.split_patterns:
            raise ValueError(f"To give splits by pattern, load the folder that {request.name} is in.")
        return files_by_split(files, Path(os.path.commonpath([file.parent for file in files])))
    paths = {file: file.relative_to(listing.root).as_posix() for file in files}
    groups: dict[str, list[Path]] = {}
    if request.split_patterns:
        tests = {split: any_of(patterns) for split, patterns in request.split_patterns.items()}
        groups = {split: [file for file in files if test(paths[file])] for split, test in tests.items()}
        if empty := [split for split, shards in groups.items() if not shards]:
            raise DataError(f"No file in {listing.root} matches the pattern of the split {empty[0]}.")
        if left := [paths[file] for file in set(files).difference(*groups.values())]:
            raise refusal(listing, left, set(paths.values()) - set(left), "the splits that splits= gives")
    elif request.templates:
        for template, file in itertools.product(map(Template, request.templates["image"]), files):
            if "split" in template.names and (match := template.match(paths[file])):
                groups.setdefault(match["split"], []).append(file)
    if groups:
        return {split: groups[name] for split, name in named_splits(groups).items()}
    splits = files_by_split(files, listing.root)
    if not request.templates:
        for shards in splits.values():
            _check_one_dataset([paths[file] for file in shards], listing.root)
    return splits


def check_accounted_for(form: str, files: Collection[Path], request: Request) -> None:
    """Raises an AmbiguityError if the folder has images or tables beside these files.

    Shards that the user's `files` argument leaves out do not count.
    """
    if not (listing := request.listing):
        return
    claimed = {file.relative_to(listing.root).as_posix() for file in files}
    claimed |= {f"{file.removesuffix('.tar')}.parquet" for file in claimed}  # img2dataset writes these.
    if _has_hub_shard(files) and len(listing.photos) <= _MAX_FIGURES:
        claimed.update(listing.photos)  # The Hugging Face Hub does not take these for data either.
    shard_suffixes = tuple({file.suffix for file in files}) if request.templates else ()
    if left := [file for file in leftovers(listing, claimed) if not file.endswith(shard_suffixes)]:
        error = refusal(listing, left, claimed, form)
        ignore = [escaped(file) for file in sorted(claimed.intersection(listing.others))]
        fixes = [("If the images are the data", {"ignore": ignore})] if listing.photos else []
        raise AmbiguityError(error.cause, *error.fixes, *fixes)


def _has_hub_shard(files: Collection[Path]) -> bool:
    return any(HUB_SHARD.fullmatch(file.name) for file in files)


def _check_one_dataset(files: Sequence[str], root: Path) -> None:
    """Raises an AmbiguityError if a split's files lie in several folders that each seem complete."""
    names = [file.rpartition("/")[2] for file in files]
    folders = sorted({file.rpartition("/")[0] for file in files if "=" not in file})  # a=b/ is a partition.
    each_seems_complete = len(set(names)) < len(names) or all(map(HUB_SHARD.fullmatch, names))
    if len(folders) <= 1 or not each_seems_complete:
        return
    common = len(os.path.commonpath(folders))
    # Each data set is named by the first folder below the part that all the paths share.
    datasets = {folder[: f"{folder}/".index("/", common + 1)] for folder in folders if len(folder) > common}
    shown = sorted(datasets)[:_MAX_DATASETS_SHOWN]
    suffix = names[0][names[0].rfind(".") :]
    raise AmbiguityError(
        f"{root} holds several data sets: {', '.join(shown)}.",
        *((f"For {folder}", {"files": f"{escaped(folder)}/**/*{suffix}"}) for folder in shown),
        ("To join them", {"files": f"**/*{suffix}"}),
    )


def _check_no_missing_shards(files: Sequence[Path]) -> None:
    """Raises a DataError if shards that are numbered as train-00000-of-00003 is are not all present."""
    series = collections.defaultdict[tuple[Path, int], dict[int, str]](dict)
    for file in files:
        if match := HUB_SHARD.fullmatch(file.name):
            series[file.parent / match[1], int(match[3])][int(match[2])] = file.name
    for (prefix, total), names in series.items():
        if len(names) < total:
            lowest = 1 if total in names else 0  # Some writers count from 1.
            missing = min(set(range(lowest, total + 1)) - names.keys())
            # The pattern names the other splits' shards too, or a recipe would lose its test split.
            root = Path(os.path.commonpath([file.parent for file in files]))
            present = ",".join(file.relative_to(root).as_posix() for file in files)
            pattern = root / (f"{{{present}}}" if len(files) > 1 else present)
            raise DataError(
                f"Only {len(names)} of the {total} shards of {prefix} are there, and {missing:05} is "
                f"missing. Fetch them, or name those that you mean: ip.load({str(pattern)!r})"
            )

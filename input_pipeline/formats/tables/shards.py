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

_MOST_PICTURES_BESIDE_DATA, _MOST_CONFIGS_NAMED = 8, 8


def may_be_the_data(request: Request, files: Sequence[Path]) -> bool:
    """Whether these files, and not the photos around them, may be the data. The rest is checked later."""
    photos = request.listing.photos if request.listing and not request.templates else []
    is_of_the_hub = any(HUB_SHARD.fullmatch(file.name) for file in files)
    return bool(files) and (is_of_the_hub or len(photos) <= _MOST_PICTURES_BESIDE_DATA)


def sharded(
    form: str,
    files: Sequence[Path],
    request: Request,
    table: Callable[[list[Path]], Table],
    declared: Mapping[str, list[Path]] | None = None,
) -> Tables:
    """Returns the data set. `declared` has each split's files, where a file of the data set says so."""
    splits = declared or split_files(files, request)
    if request.listing or re.search(r"[*?]", request.name):  # Braces say that only some are meant.
        _check_whole([file for own in splits.values() for file in own])
    if not declared:
        check_accounted_for(form, files, request)
    tables = with_split_columns({split: table(own) for split, own in splits.items()}, request)
    siblings = train_beside(files[0]) if len(tables) == 1 and not request.listing else []
    return Tables(form, tables, request, table(siblings) if siblings else None)


def split_files(files: Sequence[Path], request: Request) -> dict[str, list[Path]]:
    """Returns each split's files: by the user's patterns, or by their names."""
    if not (listing := request.listing):
        if request.split_patterns:
            raise ValueError(f"For splits by pattern, give the folder that {request.name} is in.")
        return files_by_split(files, Path(os.path.commonpath([file.parent for file in files])))
    paths, groups = {file: file.relative_to(listing.root).as_posix() for file in files}, {}
    if request.split_patterns:
        tests = {split: any_of(texts) for split, texts in request.split_patterns.items()}
        groups = {split: [file for file in files if test(paths[file])] for split, test in tests.items()}
        if empty := [split for split, own in groups.items() if not own]:
            raise DataError(f"No file in {listing.root} matches the pattern of the split {empty[0]}.")
        if left := [paths[file] for file in {*files}.difference(*groups.values())]:
            raise refusal(listing, left, {*paths.values()} - {*left}, "the splits that splits= gives")
    elif request.templates:
        templates = [x for x in map(Template, request.templates["image"]) if "split" in x.names]
        for template, file in itertools.product(templates, files):
            if found := template.match(paths[file]):
                groups.setdefault(found["split"], []).append(file)
    if groups:
        return {split: groups[name] for split, name in named_splits(groups).items()}
    splits = files_by_split(files, listing.root)
    if not request.templates:
        for own in splits.values():
            _check_one_config([paths[file] for file in own], listing.root)
    return splits


def _check_one_config(files: Sequence[str], root: Path) -> None:
    """Refuses a split whose files lie in several folders, if each folder seems whole by itself."""
    names = [file.rpartition("/")[2] for file in files]
    folders = sorted({file.rpartition("/")[0] for file in files if "=" not in file})  # not partitions
    if len(folders) > 1 and (len(set(names)) < len(names) or all(map(HUB_SHARD.fullmatch, names))):
        start, suffix = len(os.path.commonpath(folders)), names[0][names[0].rfind(".") :]
        tops = sorted(
            {folder[: (folder + "/").index("/", start + 1)] for folder in folders if len(folder) > start}
        )
        fixes = [(f"For {x}", {"files": f"{escaped(x)}/**/*{suffix}"}) for x in tops[:_MOST_CONFIGS_NAMED]]
        raise AmbiguityError(
            f"{root} holds several data sets: {', '.join(tops[:_MOST_CONFIGS_NAMED])}.",
            *fixes,
            ("To join them", {"files": f"**/*{suffix}"}),
        )


def _check_whole(files: Sequence[Path]) -> None:
    """Refuses shards that are numbered as in train-00000-of-00003 if some are missing."""
    sets = collections.defaultdict[tuple[Path, int], dict[int, str]](dict)
    for file in files:
        if shard := HUB_SHARD.fullmatch(file.name):
            sets[file.parent / shard[1], int(shard[3])][int(shard[2])] = file.name
    for (start, total), names in sets.items():
        if len(names) < total:
            first = min({*range(int(total in names), total + 1)} - names.keys())
            present = ",".join(names.values())
            pattern = start.with_name(f"{{{present}}}" if len(names) > 1 else present)
            raise DataError(
                f"Only {len(names)} of the {total} shards of {start} are there, and {first:05} is "
                f"missing. Fetch them, or name those that you mean: ip.load({str(pattern)!r})"
            )


def check_accounted_for(form: str, files: Collection[Path], request: Request) -> None:
    """Refuses a folder that has images or tables beside these files. `files=` may leave shards out."""
    if listing := request.listing:
        claimed = {file.relative_to(listing.root).as_posix() for file in files}
        claimed |= {f"{file.removesuffix('.tar')}.parquet" for file in claimed}  # img2dataset's notes
        if (
            any(HUB_SHARD.fullmatch(x.name) for x in files)
            and len(listing.photos) <= _MOST_PICTURES_BESIDE_DATA
        ):
            claimed.update(listing.photos)  # A repository's figures are no data to the hub either.
        suffixes = tuple({file.suffix for file in files}) if request.templates else ()
        if left := [file for file in leftovers(listing, claimed) if not file.endswith(suffixes)]:
            error = refusal(listing, left, claimed, form)
            others = {"ignore": [escaped(file) for file in sorted(claimed & {*listing.others})]}
            fixes = [("If the photos are the data", others)] if listing.photos else []
            raise AmbiguityError(error.cause, *error.fixes, *fixes)

"""A CSV, TSV, JSON Lines or text file that names photos, by its own path or by a pattern."""

import contextlib
import os
from pathlib import Path

from input_pipeline.base.errors import DataError
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.lists.photo_list import PhotoList, tables_of
from input_pipeline.datasets.patterns import LISTS, PARQUET
from input_pipeline.datasets.split_words import files_by_split, split_in, train_beside
from input_pipeline.datasets.tables.tables import Tables


def recognise(request: Request) -> Dataset | None:
    if not (files := request.files((*LISTS, *PARQUET, ".txt"))):
        return None
    by_split = files_by_split(files, Path(os.path.commonpath([file.parent for file in files])))
    is_named = len(by_split) > 1 or split_in(files[0].stem)
    lists = {k if is_named else None: [PhotoList(x, request) for x in own] for k, own in by_split.items()}
    tables, train = tables_of(lists), None
    if len(tables) == 1 and (siblings := train_beside(files[0])):
        with contextlib.suppress(DataError, ValueError):  # It need not be a list of photos.
            train = tables_of({"train": [PhotoList(file, request) for file in siblings]}).get("train")
    return Tables("a list", tables, request, train)

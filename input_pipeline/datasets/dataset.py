"""What `load` asks of a format, and what it tells one."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from input_pipeline.datasets.photo_files import PhotoOptions
from input_pipeline.sources.source import Source


class Request(NamedTuple):
    """`load`'s arguments."""

    name: str
    path: Path | None  # where the name is a file, a folder or an address
    data_dir: Path
    options: PhotoOptions = PhotoOptions()
    class_names: Sequence[str] | None = None
    check_input: bool = True


class Dataset(abc.ABC):
    """Data that a format has recognised."""

    splits: Sequence[str]
    takes_class_names = False

    def every_split(self) -> Sequence[str]:
        """`splits`, for a caller that takes the lack of one to mean something."""
        return self.splits

    @abc.abstractmethod
    def open(self, split: str, request: Request) -> Source:
        """A whole split: as a rule, what `preparing.open_or_prepare` gives."""

"""What `load` asks of a format, and what it tells one."""

import abc
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from input_pipeline.base import buckets
from input_pipeline.base.schema import Range, Role
from input_pipeline.datasets import patterns
from input_pipeline.datasets.photo_files import PhotoOptions
from input_pipeline.datasets.preparing import open_or_prepare
from input_pipeline.sources.source import Source

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Request:
    """`load`'s arguments."""

    name: str
    path: Path | None  # where the name is a file, a folder, a pattern or an address
    data_dir: Path
    options: PhotoOptions = PhotoOptions()  # noqa: RUF009 (it is a tuple)
    class_names: Sequence[str] | None = None
    check_input: bool = True
    image: str | None = None
    label: str | Sequence[str] | None = None
    pixel_range: Range | None = None
    roles: Mapping[str, Role] = dataclasses.field(default_factory=dict)
    cache_limit: float | None = None
    # Where a split's store is found or written. It takes `open_or_prepare`'s arguments.
    prepare: Callable[..., Source] = open_or_prepare

    @property
    def file_options(self) -> PhotoOptions:
        """For image files that can be stored at their own depth."""
        return self.options._replace(keep_depth=self.pixel_range is not None)

    def files(self, suffixes: tuple[str, ...]) -> list[Path]:
        """The file that was named, a pattern's matches, or a folder's data files; those of these kinds."""
        return [file for file in self._files if file.name.lower().endswith(suffixes)]

    @functools.cached_property
    def _files(self) -> list[Path]:
        if not self.path or buckets.address_of(self.path):
            return []
        if self.path.exists():
            return patterns.data_files_in(self.path) if self.path.is_dir() else [self.path]
        return patterns.matches(self.name) if patterns.is_pattern(self.name) else []


class Dataset(abc.ABC):
    """Data that a format has recognised."""

    splits: Sequence[str]
    aliases: Mapping[str, str] = {}  # other names for them
    takes_class_names = takes_columns = reads_in_place = False

    def every_split(self) -> Sequence[str]:
        """`splits`, for a caller that takes the lack of one to mean something."""
        return self.splits

    @abc.abstractmethod
    def open(self, split: str, request: Request) -> Source:
        """A whole split: as a rule, what `request.prepare` gives."""


def say_understood(
    what: object, form: str, splits: Iterable[str], images: str, labels: object, classes: int | None
) -> None:
    about_labels = f"labels from {labels}" if labels else "no labels"
    count = f"; {classes:,} class{'es' * (classes > 1)}" if labels and classes else ""
    message = "Took %s for %s: splits %s; images from %s; %s%s."
    _log.info(message, what, form, ", ".join(splits), images, about_labels, count)

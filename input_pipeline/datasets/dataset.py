"""What `load` tells a format, and what a format gives back."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from input_pipeline.base import buckets
from input_pipeline.base.schema import Range, Role
from input_pipeline.datasets import patterns
from input_pipeline.datasets.listing import Listing
from input_pipeline.datasets.photo_files import PhotoOptions
from input_pipeline.datasets.preparing import open_or_prepare
from input_pipeline.datasets.templates import any_of
from input_pipeline.photos.masks import Palette
from input_pipeline.sources.source import Source

Templates = Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True)
class Request:
    """`load`'s arguments, after they have been checked."""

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
    templates: Templates | None = None  # `files`
    splits: Templates | str | None = None
    ignore: Sequence[str] = ()
    palette: Palette | None = None
    encoding: str | None = None
    group: str | None = None
    # Where a split's store is found or written. It takes `open_or_prepare`'s arguments.
    prepare: Callable[..., Source] = open_or_prepare

    @property
    def file_options(self) -> PhotoOptions:
        """The options for image files that can be stored at their own depth."""
        return self.options._replace(keep_depth=self.pixel_range is not None)

    @property
    def split_patterns(self) -> Templates:
        """Each split's lists or patterns, if `splits` gives those and not a column."""
        return self.splits if isinstance(self.splits, Mapping) else {}

    @functools.cached_property
    def listing(self) -> Listing | None:
        """The files that are not ignored, if the path is a folder on a disk."""
        if not self.path or buckets.address_of(self.path) or not self.path.is_dir():
            return None
        return Listing(self.path, any_of(self.ignore) if self.ignore else None)

    def files(self, suffixes: tuple[str, ...]) -> list[Path]:
        """Returns the files of these kinds: the one that was named, a pattern's matches, or a folder's."""
        if listing := self.listing:
            files = listing.with_suffix(suffixes)
            if self.templates:
                files = list(filter(any_of(self.templates["image"]), files))
            return [listing.root / file for file in sorted(files, key=patterns.in_number_order)]
        return [file for file in self._named_files if file.name.lower().endswith(suffixes)]

    @functools.cached_property
    def _named_files(self) -> list[Path]:
        if not self.path or buckets.address_of(self.path):
            return []
        if self.path.exists():
            return [self.path]
        return patterns.matches(self.name) if patterns.is_pattern(self.name) else []


class Dataset(abc.ABC):
    """Data that a format has recognised."""

    splits: Sequence[str]
    aliases: Mapping[str, str] = {}  # other names for the splits
    is_users_files = False  # whether it takes the arguments that describe files, such as `label`
    is_hashed = False  # whether its examples are in the order of a hash of their names
    reads_in_place = False

    def every_split(self) -> Sequence[str]:
        """Returns `splits`, for a caller that takes the lack of one to mean something."""
        return self.splits

    def check_no_groups(self) -> None:  # noqa: B027
        """Raises an AmbiguityError if its paths show groups of examples that no field gives."""

    @abc.abstractmethod
    def open(self, split: str, request: Request) -> Source:
        """Returns a whole split. As a rule, that is what `request.prepare` gives."""

"""Opens data sets by name or by path."""

import codecs
import contextlib
import dataclasses
import numbers
import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.formats import listing as patterns
from input_pipeline.formats.dataset import Dataset, Request, Templates, without_skipped
from input_pipeline.formats.image_files import PhotoOptions
from input_pipeline.formats.named.catalogue import NAMES
from input_pipeline.formats.split_names import standard_split
from input_pipeline.images.masks import checked_palette
from input_pipeline.io import buckets
from input_pipeline.io.files import StrPath, default_data_dir
from input_pipeline.schema import AmbiguityError, DataError, Range, checked_range, unknown_name
from input_pipeline.sources.arrays import with_pixel_range
from input_pipeline.sources.concat import Concatenation
from input_pipeline.sources.holdout import with_group
from input_pipeline.sources.roles import Roles, checked_roles, with_roles
from input_pipeline.sources.source import Source, parse_slice, parse_split

# The recogniser of each format, in the order that they are asked. Each takes a request and returns a Dataset,
# None, or another Request to ask them all.
FORMATS = [
    "named.catalogue:recognise",
    "saved:recognise",
    "tfds:recognise",
    "parquet:recognise",
    "webdataset:recognise",
    "arrays:recognise",
    "archive:recognise",
    "folder:recognise",
    "tables.file_tables:recognise",
    "tfds:recognise_name",
]

Patterns = str | Sequence[str]


def load(
    name: StrPath,
    split: str = "train",
    *,
    data_dir: StrPath | None = None,
    check_input: bool = True,
    files: Patterns | Mapping[str, Patterns] | None = None,
    splits: Mapping[str, Patterns] | str | None = None,
    ignore: Patterns | None = None,
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    group: str | None = None,
    class_names: Sequence[str] | None = None,
    roles: Roles | None = None,
    palette: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    store_size: int | None = None,
    skip_bad_files: bool = False,
    use_exif: bool | None = None,
    pixel_range: Range | None = None,
    cache_limit: float | None = None,
) -> Source:
    """Opens a data set, downloading and preparing it the first time.

    Args:
        name: "cifar10", "cifar100", "mnist", "fashion_mnist", "imagenet2012"; "pathfinder32", "64",
            "128" or "256", whose splits are its levels, or as in "pathfinder32_s5", S5's; any TFDS image
            data set, as "NAME[/CONFIG][:VERSION]"; or a path. That may be a folder of photos, a prepared
            TFDS folder or a saved store; Parquet, Arrow, WebDataset, CSV, TSV, JSON Lines, NumPy or HDF5
            files, as one, a pattern or a folder; or a zip or tar of any of those.
        split: A TFDS split string, such as "test", "train[:90%]" or "train+test".
        data_dir: Where a named data set's files are looked for and downloads go; it may be a gs://
            path. The default is `$TFDS_DATA_DIR`, else `~/tensorflow_datasets`.
        check_input: Whether to prepare again if the files have changed since.
        files: Where a folder's images lie, such as "{label}/{split}/*.jpg"; or a template for each field,
            such as `{"image": "img/{name}.jpg", "segmentation": "gt/{name}.png"}`. Files are joined on their
            placeholders. Those other than {split} and {label} become text fields.
        splits: For each split, the text files that list its images, or a pattern such as "day1/**". The
            pattern "*" takes the rest. For a table, the column that gives each row's split, or "" for none.
        ignore: Patterns of the files and folders to leave out, such as `["doc/**"]`.
        image: The column, member or array that holds the images, where that is not evident.
        label: The one that holds the labels; several, in a list or between commas; or "" for none.
        group: The field, such as "patient_id", whose values a recipe's held-out split never divides.
        class_names: Your files' classes, in label order. The default is the train split's, sorted.
        roles: The columns or fields that move with the image, as for `from_arrays`. The field
            "segmentation" of a folder needs none.
        palette: Each class's colour or gray level in the masks, in class order, such as
            `{"soil": (0, 0, 0), "crop": (0, 255, 0)}`. The name "" marks unlabelled pixels.
        encoding: That of text files, and of the names in a zip, such as "cp1250".
        store_size: Stores larger photos once at this short side, as JPEG: lossy, but much faster.
        skip_bad_files: Leaves out the photos and rows that cannot be used, and lists them in `info.skipped`.
        use_exif: Whether to turn photos upright by their EXIF tag. The default does so for your own files.
        pixel_range: The values of black and white, as for `from_arrays`. With it, image files keep
            their own depth and bands, and must have one size or a `store_size`.
        cache_limit: Reads a saved store in place from its bucket, and keeps at most this many bytes of it on
            disk, for all its splits and processes together. Without it, a store that fits is copied.

    Returns:
        The split's examples.

    Raises:
        DataError: If the files are missing or damaged, or could mean several things. In that case the
            message has a call for each meaning.
    """
    options = {key: value for key, value in locals().items() if key not in ("name", "split")}
    return OpenDataset(name, **options).load(split)


class OpenDataset:
    """A data set that is recognised once, for loading several splits. It takes `load`'s options."""

    def __init__(self, name: StrPath, **options: Any) -> None:
        self._name, self._options = name, options
        with self.writing_calls():
            self.dataset, self.request = _recognised(_request_for(name, **options))
        _check_arguments(self.dataset, self.request)

    @property
    def splits(self) -> Sequence[str]:
        return self.dataset.every_split()

    def load(self, split: str, prepare: Callable[..., Source] | None = None) -> Source:
        """Returns what a split string selects. `prepare` takes the place of the cache."""
        request = dataclasses.replace(self.request, prepare=prepare) if prepare else self.request
        parts = dict[str, Source]()
        for split_name, selection in parse_split(split, self.dataset.splits, standard=self._respelt):
            with self.writing_calls(split):
                whole = self.dataset.open(split_name, request)
            rows = parse_slice(selection, len(whole))
            parts[f"part {len(parts) + 1} ({split_name})"] = without_skipped(whole, rows)
        source = Concatenation(parts) if len(parts) > 1 else parts.popitem()[1]
        if not self.dataset.is_users_files:
            source = with_roles(source, request.roles)
        source = with_pixel_range(source, request.pixel_range)
        try:
            return with_group(source, request.group)
        except ValueError:
            if "train" in split:  # A held-out split need not have the groups' field.
                raise
            return source

    def _respelt(self, name: str) -> str:
        aliases = self.dataset.aliases
        return aliases.get(name) or aliases.get(standard_split(name), standard_split(name))

    @contextlib.contextmanager
    def writing_calls(self, split: str = "train") -> Iterator[None]:
        """Completes each fix of an AmbiguityError to a whole call, with the arguments already given."""
        try:
            yield
        except AmbiguityError as error:
            defaults, fixes = load.__kwdefaults__ or {}, []
            given = {k: v for k, v in self._options.items() if v is not defaults[k] and not _is_empty(v)}
            given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
            for when, arguments in error.fixes:
                ignored = [*_as_list("ignore", given.get("ignore", ())), *arguments.get("ignore", ())]
                fixes.append((when, given | dict(arguments) | ({"ignore": ignored} if ignored else {})))
            whole = AmbiguityError(error.cause, *fixes)
            whole.call = (os.fspath(self._name), *([] if split == "train" else [split]))
            raise whole from None


def _is_empty(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and not value


def is_path(name: StrPath) -> bool:
    """Whether `load` takes `name` for a path. A folder with a known data set's name is written "./mnist"."""
    if isinstance(name, os.PathLike):
        return True
    path = Path(name).expanduser()
    exists = path.is_dir() or (bool(path.suffix) and path.is_file())
    is_like_one = "://" in name or name.lower().endswith(patterns.SUFFIXES) or patterns.is_pattern(name)
    return name not in NAMES and bool(name) and (is_like_one or exists)


def _request_for(
    name: StrPath,
    *,
    data_dir: StrPath | None = None,
    files: Any = None,
    splits: Any = None,
    ignore: Any = None,
    class_names: Iterable[Any] | None = None,
    palette: Any = None,
    encoding: str | None = None,
    store_size: int | None = None,
    skip_bad_files: bool = False,
    use_exif: bool | None = None,
    pixel_range: Range | None = None,
    roles: Roles | None = None,
    cache_limit: float | None = None,
    **others: Any,
) -> Request:
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"load takes a name or a path. For a {type(name).__name__}, use as_source.")
    path = buckets.local_path(name) if is_path(name) else None
    if path and path.is_file() and not buckets.address_of(path):
        path = patterns.file_path(os.fspath(name))
    templates = _by_name("files", files if hasattr(files, "items") or not files else {"image": files})
    if templates and "image" not in templates:
        raise ValueError(f"files needs a template for 'image', but has only {', '.join(templates)}.")
    return Request(
        os.fspath(name) if path else str(name),
        path,
        buckets.local_path(data_dir or default_data_dir()),
        PhotoOptions(store_size, skip_bad_files, use_exif).checked(),
        None if class_names is None else list(map(str, class_names)),
        pixel_range=checked_range(pixel_range),
        roles=checked_roles(roles),
        cache_limit=_checked_limit(cache_limit),
        templates=templates,
        splits=splits if isinstance(splits, str) else _by_name("splits", splits),
        ignore=_as_list("ignore", ignore or ()),
        palette=checked_palette(palette),
        encoding=_checked_encoding(encoding),
        **others,
    )


def _by_name(argument: str, given: Any) -> Templates | None:
    if not given:
        return None
    if not hasattr(given, "items"):
        raise ValueError(f"{argument} must be a dict, such as {{'train': 'train.txt'}}, not {given!r:.200}.")
    return {str(name): _as_list(argument, value) for name, value in given.items()}


def _as_list(argument: str, given: Any) -> list[str]:
    values = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(value, str | os.PathLike) and os.fspath(value) for value in values):
        raise ValueError(f"{argument} takes paths or patterns, such as 'doc/**', not {given!r:.200}.")
    return list(map(os.fspath, values))


def _checked_encoding(encoding: str | None) -> str | None:
    try:
        return None if encoding is None else codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ValueError(
            f"Python has no encoding {encoding!r}. Name one such as 'cp1250' or 'gbk'."
        ) from None


def _checked_limit(limit: Any) -> float | None:
    if limit is None or (
        isinstance(limit, numbers.Real) and not isinstance(limit, bool) and 0 <= float(limit) < 2**63
    ):
        return None if limit is None else float(limit)
    raise ValueError(f"cache_limit must be a number of bytes, such as 20 * 2**30 or 20e9, not {limit!r}.")


def _check_arguments(dataset: Dataset, request: Request) -> None:
    """Refuses the arguments that this kind of data would ignore."""
    if request.cache_limit is not None and not dataset.reads_in_place:
        raise ValueError(
            f"cache_limit is for a saved store, and {request.name} would be prepared whole on this disk. "
            "Leave it out, or write a store with `python -m input_pipeline prepare INPUT --out gs://...`."
        )
    for_folders = {"files": request.templates, "ignore": request.ignore or None}
    for_files = {key: getattr(request, key) for key in ("class_names", "image", "label", "splits", "palette")}
    for argument, value in (for_folders | for_files | {"encoding": request.encoding}).items():
        if value is not None and not dataset.is_users_files:
            raise ValueError(f"{argument} is for your own files; {request.name} has its own. Leave it out.")
        if value is not None and argument in for_folders and not request.listing:
            raise ValueError(f"{argument} is for a folder or an archive, and {request.name} is neither.")


def _recognised(request: Request) -> tuple[Dataset, Request]:
    for each in FORMATS:
        if found := pkgutil.resolve_name(f"input_pipeline.formats.{each}")(request):
            return _recognised(found) if isinstance(found, Request) else (found, request)
    name, kinds = request.name, f"a folder, or {', '.join(patterns.SUFFIXES)} files"
    if request.path and buckets.address_of(request.path):
        raise DataError(f"{name} is no saved store or TFDS folder. Copy other data to a disk to load it.")
    if request.files(("",)):
        raise DataError(f"{name} is not data that load reads: {kinds}, with one archive at a time.")
    if request.path or os.sep in name:
        raise DataError(f"{name} is not a folder or a file. Give a data set's name, {kinds}.")
    raise unknown_name("data set or folder", name, NAMES)

"""Opens a data set by its name or path.

`load` checks its arguments into a `Request`, and offers that to each format in `FORMATS`. The first format
that recognises the data returns a `Dataset`, which opens one split at a time.
"""

import codecs
import contextlib
import dataclasses
import numbers
import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.formats.dataset import Dataset, Request, Templates, split_roles, without_skipped
from input_pipeline.formats.image_files import PhotoOptions
from input_pipeline.formats.listing import SUFFIXES, file_path, is_pattern
from input_pipeline.formats.named.catalogue import NAMES
from input_pipeline.formats.split_names import standard_split
from input_pipeline.images.masks import checked_palette
from input_pipeline.io.files import default_data_dir
from input_pipeline.io.paths import PathOrAddress, as_path, is_mistyped_address
from input_pipeline.schema import (
    BOXES,
    AmbiguityError,
    BoxesField,
    DataError,
    PerBoxField,
    Range,
    checked_range,
    unknown_name,
)
from input_pipeline.sources.arrays import with_pixel_range
from input_pipeline.sources.boxes import checked_format
from input_pipeline.sources.concat import Concatenation
from input_pipeline.sources.holdout import with_group
from input_pipeline.sources.roles import Roles, with_roles
from input_pipeline.sources.source import Source, parse_slice, parse_split, split_names_in, without_fields

# The function that recognises each format, in the order that they are tried. Each takes a Request, and
# returns a Dataset, None if the data is not its own, or another Request to offer to all the formats.
FORMATS = [
    "named.catalogue:recognise",
    "saved:recognise",
    "tfds:recognise",
    "parquet:recognise",
    "webdataset:recognise",
    "arrays:recognise",
    "archive:recognise",
    "box_files:recognise",
    "coco:recognise",
    "folder:recognise",
    "tables.file_tables:recognise",
    "tfds:recognise_name",
]

Patterns = str | Sequence[str]


def load(
    name: PathOrAddress,
    split: str = "train",
    *,
    data_dir: PathOrAddress | None = None,
    check_input: bool = True,
    files: Patterns | Mapping[str, Patterns] | None = None,
    splits: Mapping[str, Patterns] | str | None = None,
    ignore: Patterns | None = None,
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    caption: str | Sequence[str] | None = None,
    caption_lines: bool | None = None,
    group: str | None = None,
    class_names: Sequence[str] | None = None,
    roles: Roles | None = None,
    palette: Mapping[str, Any] | None = None,
    box_format: str | None = None,
    keypoint_names: Sequence[str] | None = None,
    encoding: str | None = None,
    store_size: int | None = None,
    skip_bad_files: bool = False,
    use_exif: bool | None = None,
    pixel_range: Range | None = None,
    cache_limit: float | None = None,
) -> Source:
    """Opens a data set, downloading and preparing it the first time.

    Args:
        name: A data set's name, or a path. The names are "cifar10", "cifar100", "mnist", "fashion_mnist" and
            "imagenet2012"; "pathfinder32", "64", "128" and "256", whose splits are the levels, or S5's splits
            with a name such as "pathfinder32_s5"; and any TFDS image data set, as "NAME[/CONFIG][:VERSION]".
            A path may be a folder of photos, a prepared TFDS folder or a saved store. It may also be one
            file, a pattern or a folder of Parquet, Arrow, WebDataset, CSV, TSV, JSON Lines, NumPy or HDF5
            files, one of COCO's JSON files, YOLO's YAML file, or a zip or tar of any of these.
        split: A TFDS split string, such as "test", "train[:90%]" or "train+test".
        data_dir: Where a named data set's files are looked for, and where downloads go. It may be a gs://
            path. The default is `$TFDS_DATA_DIR`, or else `~/tensorflow_datasets`.
        check_input: Whether to prepare the data again if its files have changed.
        files: A template for the paths of a folder's images, such as "{label}/{split}/*.jpg", or a template
            for each field, such as `{"image": "img/{name}.jpg", "segmentation": "gt/{name}.png"}`. Files are
            joined on their placeholders. Placeholders other than {split} and {label} become text fields.
        splits: For each split, the text files that list its images, or a pattern such as "day1/**". The
            pattern "*" takes the rest. For a table, the column that gives each row's split, or "" for none.
        ignore: Patterns of the files and folders to leave out, such as `["doc/**"]`.
        image: The column, tar member or array that holds the images, if that is not evident.
        label: The column, tar member or array that holds the labels, or "" for no labels. Give several as a
            list, or separate them with commas.
        caption: The column or tar member that becomes "caption", if its name does not say so. Give several
            as for `label`. Rows that differ only in their captions become one example. With "", no column
            is chosen and no rows are joined.
        caption_lines: Whether each line of a caption, such as a .txt file's, is a caption of its own. By
            default the whole text is one.
        group: The field, such as "patient_id", whose values a recipe's held-out split never divides.
        class_names: The classes of your files, in label order. The default is the train split's, sorted.
        roles: The role of some columns or fields, as for `from_arrays`. A "label_map" or an "image" moves
            with the image. It has the image's size, or the same whole multiple of it in every example. A
            "tensor" stays as it is under geometric transforms, even if it looks spatial. The field
            "segmentation" of a folder needs no role.
        palette: Each class's colour or gray level in the masks, in class order, such as
            `{"soil": (0, 0, 0), "crop": (0, 255, 0)}`. The name "" marks unlabelled pixels.
        box_format: What a box's four numbers are, where the files do not say: "xyxy", "xywh", "cxcywh" or
            "yxyx" in pixels; any of those after "rel_" for fractions; or "voc", which counts pixels from 1.
            With "", no boxes are read.
        keypoint_names: The keypoints' names, if the files have none. A flip swaps "left" and "right".
        encoding: The encoding of text files and of the names in a zip, such as "cp1250".
        store_size: Shrinks larger photos once to this short side, and stores them as JPEG. This is lossy,
            but they load much faster.
        skip_bad_files: Leaves out the photos and rows that cannot be used, and lists them in `info.skipped`.
        use_exif: Whether to turn photos upright by their EXIF tag. The default does so for your own files.
        pixel_range: The values of black and white, as for `from_arrays`. With it, image files keep their
            own bit depth and channels, and must have one size or a `store_size`.
        cache_limit: Streams a saved store from its bucket, and keeps at most this many bytes of it on disk,
            for all its splits and processes together. Without it, a store that fits on the disk is copied.

    Returns:
        The split's examples.

    Raises:
        ValueError: If an argument is invalid, or does not apply to this kind of data.
        DataError: If the files are missing or damaged, or could mean several things. In the last case the
            message has a call for each meaning.
    """
    options = {key: value for key, value in locals().items() if key not in ("name", "split")}
    return OpenDataset(name, [split], **options).load(split)


class OpenDataset:
    """A data set that is recognised once, so that several splits can be loaded.

    Args:
        name: As for `load`.
        expected: The split strings that will be loaded, where they are known.
        **options: As for `load`.
    """

    def __init__(self, name: PathOrAddress, expected: Iterable[str] = (), **options: Any) -> None:
        self._name, self._options = name, options
        spatial_kinds, self._other_kinds = split_roles(options.get("roles"))
        box_column = next((name for name, kind in self._other_kinds.items() if kind is BoxesField), None)
        self._other_kinds.pop(box_column or "", None)
        splits = [each for text in expected for each in split_names_in(text)]
        for_formats: dict[str, Any] = options | {"roles": spatial_kinds, "expected_splits": splits}
        for_formats |= {"box_column": box_column, "box_format": checked_format(options.get("box_format"))}
        with self.completing_fixes():
            self.dataset, self.request = _recognise(_make_request(name, **for_formats))
        _check_arguments(self.dataset, self.request)

    @property
    def splits(self) -> Sequence[str]:
        return self.dataset.every_split()

    def load(self, split: str, prepare: Callable[..., Source] | None = None) -> Source:
        """Returns the examples that a split string selects. `prepare` replaces `open_or_prepare`."""
        request = dataclasses.replace(self.request, prepare=prepare) if prepare else self.request
        parts = dict[str, Source]()
        for split_name, selection in parse_split(split, self.dataset.splits, standard=self._split_for):
            with self.completing_fixes(split):
                whole = self.dataset.open(split_name, request)
            rows = parse_slice(selection, len(whole))
            parts[f"part {len(parts) + 1} ({split_name})"] = without_skipped(whole, rows)
        source = Concatenation(parts) if len(parts) > 1 else parts.popitem()[1]
        if not self.dataset.is_users_files:
            source = with_roles(source, request.roles)
        is_held_out = "train" not in split  # Such a split need not have all the train split's fields.
        if (request.box_format or request.box_column) and not (is_held_out or BOXES in source.info.roles):
            raise DataError(
                f"{request.name} has no boxes that can be read. A table needs columns such as xmin, ymin, "
                "xmax and ymax, or one such as 'objects' or 'bbox' that holds only numbers. A folder needs "
                "files= with a template for 'boxes'. Otherwise leave out box_format."
            )
        for name, kind in self._other_kinds.items():
            # A column with a reserved name, such as "mask", becomes the field "source_mask".
            field = next((x for x in (name, f"source_{name}") if x in source.info.fields), None)
            if field or not is_held_out:
                source = with_roles(source, {field or name: kind})
        if request.box_format == "":  # A saved store has its boxes whatever was asked.
            source = without_fields(
                source, [k for k, v in source.info.fields.items() if isinstance(v, PerBoxField)]
            )
        source = with_pixel_range(source, request.pixel_range)
        try:
            return with_group(source, request.group)
        except ValueError:
            if not is_held_out:
                raise
            return source

    def check_no_groups(self) -> None:
        """Raises an AmbiguityError if the paths show groups of examples that no field records."""
        with self.completing_fixes():
            self.dataset.check_no_groups()

    def _split_for(self, name: str) -> str:
        """Returns the split that another spelling, such as "val", stands for."""
        aliases = self.dataset.aliases
        return aliases.get(name) or aliases.get(standard_split(name), standard_split(name))

    @contextlib.contextmanager
    def completing_fixes(self, split: str = "train") -> Iterator[None]:
        """Turns each fix of an AmbiguityError into a whole call to `load`, with the user's arguments."""
        try:
            yield
        except AmbiguityError as error:
            fixes = [(condition, self._arguments_with(fix)) for condition, fix in error.fixes]
            whole = AmbiguityError(error.cause, *fixes)
            whole.call = (_as_text(self._name),) if split == "train" else (_as_text(self._name), split)
            raise whole from None

    def _arguments_with(self, fix: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arguments that the user gave, together with those of a fix."""
        given, defaults = {}, load.__kwdefaults__ or {}
        for name, value in self._options.items():
            is_empty = isinstance(value, list | tuple | dict) and not value
            if value is not defaults[name] and not is_empty:
                given[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        arguments = given | dict(fix)
        if ignored := [*_as_list("ignore", given.get("ignore", ())), *fix.get("ignore", ())]:
            arguments["ignore"] = ignored
        if "roles" in fix:
            arguments["roles"] = {name: kind.role for name, kind in self._other_kinds.items()} | fix["roles"]
        return arguments


def is_path(name: PathOrAddress) -> bool:
    """Returns whether `load` takes `name` for a path. A folder called "mnist" is written "./mnist"."""
    if not isinstance(name, str):
        return True
    if not name or name in NAMES:
        return False
    path = Path(name).expanduser()
    exists = path.is_dir() or (bool(path.suffix) and path.is_file())
    return (
        exists
        or "://" in name
        or is_mistyped_address(name)
        or name.lower().endswith(SUFFIXES)
        or is_pattern(name)
    )


def _as_text(name: PathOrAddress) -> str:
    return os.fspath(name) if isinstance(name, os.PathLike) else str(name)


def _recognise(request: Request) -> tuple[Dataset, Request]:
    """Returns the data set of the first format that recognises it, and the request that it was given."""
    for function in FORMATS:
        if found := pkgutil.resolve_name(f"input_pipeline.formats.{function}")(request):
            return _recognise(found) if isinstance(found, Request) else (found, request)
    name, readable = request.name, f"a folder, or {', '.join(SUFFIXES)} files"
    if request.address:
        raise DataError(
            f"{name} has no saved store or TFDS folder. Check the address. Data of any other kind "
            "must be on a disk."
        )
    if request.files(("",)):
        raise DataError(f"{name} is not data that load reads. Give {readable}, with one archive at a time.")
    if request.path or os.sep in name:
        raise DataError(f"{name} is not a folder or a file. Give a data set's name, {readable}.")
    raise unknown_name("data set or folder", name, NAMES)


def _make_request(
    name: PathOrAddress,
    *,
    data_dir: PathOrAddress | None = None,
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
    cache_limit: float | None = None,
    **unchanged: Any,
) -> Request:
    """Checks `load`'s arguments and brings each to one form."""
    if not (isinstance(name, str | os.PathLike) or hasattr(name, "storage_options")):
        raise ValueError(f"load takes a name or a path. For a {type(name).__name__}, use as_source.")
    place = as_path(name) if is_path(name) else None
    path, address = (place, None) if isinstance(place, Path) else (None, place)
    if path and path.is_file():
        path = file_path(_as_text(name))
    if files and not hasattr(files, "items"):
        files = {"image": files}
    templates = _as_dict_of_lists("files", files)
    if templates and "image" not in templates:
        raise ValueError(f"files needs a template for 'image', but has only {', '.join(templates)}.")
    return Request(
        _as_text(name),
        path,
        as_path(data_dir or default_data_dir()),
        PhotoOptions(store_size, skip_bad_files, use_exif).checked(),
        None if class_names is None else list(map(str, class_names)),
        pixel_range=checked_range(pixel_range),
        cache_limit=_checked_cache_limit(cache_limit),
        templates=templates,
        splits=splits if isinstance(splits, str) else _as_dict_of_lists("splits", splits),
        ignore=_as_list("ignore", ignore or ()),
        palette=checked_palette(palette),
        encoding=_checked_encoding(encoding),
        address=address,
        **unchanged,
    )


def _as_dict_of_lists(argument: str, given: Any) -> Templates | None:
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


def _checked_cache_limit(limit: Any) -> float | None:
    if limit is None:
        return None
    if isinstance(limit, numbers.Real) and not isinstance(limit, bool) and 0 <= float(limit) < 2**63:
        return float(limit)
    raise ValueError(f"cache_limit must be a number of bytes, such as 20 * 2**30 or 20e9, not {limit!r}.")


def _check_arguments(dataset: Dataset, request: Request) -> None:
    """Raises a ValueError for an argument that this kind of data would ignore."""
    if request.cache_limit is not None and not dataset.is_streamable:
        raise ValueError(
            f"cache_limit is for a saved store, and {request.name} would be prepared whole on this disk. "
            "Leave it out, or write a store with `python -m input_pipeline prepare INPUT --out gs://...`."
        )
    for_folders = {"files": request.templates, "ignore": request.ignore or None}
    for_any_files = (
        "class_names",
        "image",
        "label",
        "caption",
        "caption_lines",
        "splits",
        "palette",
        "keypoint_names",
        "encoding",
    )
    for argument, value in (for_folders | {name: getattr(request, name) for name in for_any_files}).items():
        if value is not None and not dataset.is_users_files:
            raise ValueError(f"{argument} is for your own files; {request.name} has its own. Leave it out.")
        if value is not None and argument in for_folders and not request.listing:
            raise ValueError(f"{argument} is for a folder or an archive, and {request.name} is neither.")

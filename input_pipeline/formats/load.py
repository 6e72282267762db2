"""Opens a data set by its name or path.

`load` puts its checked arguments in a `Request`, and offers it to each format in `FORMATS`. The first format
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
    """Opens a data set by its name or path, downloading and preparing it the first time.

    **Preparing.** The first call copies the split into a store in the cache, and later calls open that store.
    Preparing decodes every image once, and then reports all the files or rows that cannot be used, each with
    its location and cause. It also logs how the files were understood, at level `INFO`. Each split, location
    and set of options has its own store. A store that would not fit on its disk is rejected before it is
    written; for encoded images, its size is estimated from a sample.

    **Ambiguous files.** If the files could mean several things, `load` does not guess. It raises a
    `DataError` whose message has a complete call for each meaning.

    **Buckets.** Only saved stores and TFDS folders can be loaded from a bucket. All other files must be on a
    disk.

    Args:
        name: The name of a data set, or a path. A name is `"cifar10"`, `"cifar100"`, `"mnist"`,
            `"fashion_mnist"`, `"imagenet2012"`, a Pathfinder release such as `"pathfinder32"`, or any TFDS
            image data set. A path is a folder of images, a saved store, a prepared TFDS folder, a COCO JSON
            file or a YOLO YAML file. It can also be a file, folder or pattern of CSV, TSV, JSON Lines,
            Parquet, Arrow, WebDataset, NumPy or HDF5 files, or a zip or tar archive. A pattern can use `*`,
            `?`, `[0-9]`, `**` and braces, as in `"shards/{000..127}.tar"`. To load a folder that has the name
            of a built-in data set, write `"./mnist"`.
        split: A TFDS split string, such as `"test"`, `"train[:90%]"`, `"train[100:200]"`, `"train[-10%:]"`,
            `"train+test"` or `"all"`. A slice must not be empty, reach outside the split, or mix a count with
            a percentage.
        data_dir: The folder in which named data sets are looked for, and to which they are downloaded. It can
            be read-only, or a `gs://` path. The default is `$TFDS_DATA_DIR`, or else `~/tensorflow_datasets`.
        check_input: Whether to prepare the data again if a file's name, size or modification time has
            changed. For your own files, a `chmod` or an edit that keeps the date counts too. `False` saves a
            `stat` of every file, although a folder is still listed.
        files: A path template for the images in a folder, such as `"{label}/{split}/*.jpg"`, or a dict with a
            template for each field, such as `{"image": "img/{name}.jpg", "segmentation": "gt/{name}.png"}`.
        splits: For a folder, a dict that gives each split's text file of image names, or a pattern such as
            `"day1/**"`. For a table, the name of the column that holds each row's split, or `""` for none.
        ignore: Patterns of the files and folders to leave out, such as `["doc/**", "**/*.json"]`.
        image: The column, tar member or array that holds the images, if there are several candidates.
        label: The column, tar member or array that holds the labels, or `""` for no labels. Give several as a
            list, or separate them with commas.
        caption: The column or tar member that becomes the field `"caption"`. Give several as for `label`.
            Rows that differ only in their captions become one example. With `""`, no column is chosen and no
            rows are joined.
        caption_lines: Whether each line of a text is a separate caption. By default, the whole text is one
            caption.
        group: A field, such as `"patient_id"`. When a recipe holds out part of the data, examples with the
            same value in this field stay on the same side. `""` states that there are no such groups.
        class_names: The classes of your files, in label order. The default is the train split's classes,
            sorted.
        roles: The roles of some columns or fields, as for `from_arrays`. A `"label_map"` or an `"image"` is
            cropped, flipped and resized with the main image. It must have that image's size, or the same
            whole multiple of it in every example. Geometric transforms leave a `"tensor"` unchanged. A
            folder's `"segmentation"` field needs no role.
        palette: The colour or gray level of each class in the masks, in class order, such as
            `{"soil": (0, 0, 0), "crop": (0, 255, 0)}`. The name `""` marks unlabelled pixels.
        box_format: What the four numbers of a box are, as for `from_arrays`: for example `"xyxy"`, `"xywh"`
            or `"rel_cxcywh"`. It overrides the convention of COCO, Pascal VOC or YOLO files. With `""`, no
            boxes are read.
        keypoint_names: The names of the keypoints, if the files have none. A flip swaps the keypoints whose
            names differ only in `left` and `right`.
        encoding: The encoding of text files and of the file names in a zip, such as `"cp1250"`.
        store_size: If given, larger images are shrunk once to this short side and stored as JPEG of quality
            90. This is lossy, but the store is smaller and much faster to decode. By default, the store holds
            each file's bytes and an index for each JPEG, so it is about a tenth larger than the files. With
            `pixel_range`, the central square of each image is resized to this size instead. It has no effect
            on a saved store, CIFAR, MNIST or Pathfinder.
        skip_bad_files: Whether to leave out the images and rows that cannot be used, instead of raising an
            error. They are listed in `info.skipped`, and every load logs a warning. It also leaves out an
            unreadable Parquet file, shard, archive member, or one of several `.npz` files. A failure that may
            be temporary, such as a missing permission, is retried at every load. Running out of memory is
            always an error.
        use_exif: Whether to turn images upright according to their EXIF tag. By default, this is done for
            your own files, but not for ImageNet or TFDS data sets.
        pixel_range: The pixel values of black and white, as for `from_arrays`. If it is given, image files
            keep their own bit depth and channels. They are then stored as arrays, so the source has no
            `paths`, and they must all have one shape unless you pass `store_size`.
        cache_limit: If given, a saved store is streamed from its bucket, and at most this many bytes of it
            are kept on disk, for all its splits and processes together. By default, a store that fits on the
            disk is copied.

    Returns:
        A source with the split's examples.

    Raises:
        ValueError: If an argument is invalid, or does not apply to this kind of data.
        DataError: If the files are missing or damaged, or could mean several things.

    Example:
        train = ip.load("cifar10", "train[:90%]")
        photos = ip.load("photos", store_size=256)
        birds = ip.load("train.csv", label="species")
    """
    options = {key: value for key, value in locals().items() if key not in ("name", "split")}
    return OpenDataset(name, [split], **options).load(split)


class OpenDataset:
    """A data set that is recognised once, so that several of its splits can be loaded.

    Args:
        name: The name or path of the data set, as for `load`.
        expected: The split strings that will be loaded, if they are known. A web server that does not list
            its folders is asked for these splits by name.
        **options: Keyword arguments of `load`.

    Raises:
        ValueError: If an option is invalid, or does not apply to this kind of data.
        DataError: If the data is not recognised, or could mean several things.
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
        """The names of the data set's splits."""
        return self.dataset.every_split()

    def load(self, split: str, prepare: Callable[..., Source] | None = None) -> Source:
        """Returns a source with the examples that a split string selects.

        Args:
            split: A split string, such as `"train[:90%]"`.
            prepare: A function that finds or writes a split's store in place of the cache, as `prepare --out`
                does. It is for the library's own use.
        """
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
        """Checks that a random held-out split could not leak information through groups of related images.

        Raises:
            AmbiguityError: If the images lie in folders that are named like groups, such as one for each
                patient, and no field records those folders.
        """
        with self.completing_fixes():
            self.dataset.check_no_groups()

    def _split_for(self, name: str) -> str:
        """Returns the split that another spelling, such as "val", stands for."""
        aliases = self.dataset.aliases
        return aliases.get(name) or aliases.get(standard_split(name), standard_split(name))

    @contextlib.contextmanager
    def completing_fixes(self, split: str = "train") -> Iterator[None]:
        """Returns a context manager that completes the suggestions of any `AmbiguityError` raised inside it.

        Each suggestion becomes a whole call to `load`, including the arguments that the user already gave.

        Args:
            split: The split string to show in those calls.
        """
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
    """Returns whether `load` treats a name as a path, and not as the name of a data set.

    Args:
        name: The first argument of `load`. A built-in name such as `"mnist"` is never a path, even if there
            is a folder of that name.
    """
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

"""The keyword arguments of `load` can be given as flags of `python -m input_pipeline`, or as config fields.

In the second column, each entry is a flag of `python -m input_pipeline`. In the third, each entry follows
`--config.` in a command such as `python -m train.main`.

| In Python | As a flag | As a config field |
|---|---|---|
| `data_dir=DIR` | `--data-dir DIR` | `data_dir=DIR` |
| `check_input=False` | None | `photos.check_input=False` |
| `files="{label}/*"` | `--files '{label}/*'` | `files='{label}/*'` |
| `files={"image": A, "depth": B}` | `--files image=A depth=B` | `files.image=A`, `files.depth=B` |
| `splits={"train": A, "test": B}` | `--splits train=A test=B` | `splits.train=A`, `splits.test=B` |
| `splits="usage"` | `--splits usage` | `splits.column=usage` |
| `ignore=[A, B]` | `--ignore A B` | `ignore="('A', 'B')"` |
| `image="scan"` | `--image scan` | `image=scan` |
| `label=["x", "y"]` | `--label x,y` | `label=x,y` |
| `caption="title"` | `--caption title` | `caption=title` |
| `caption_lines=True` | `--caption-lines` | `caption_lines=True` |
| `group="patient"` | `--group patient` | `group=patient` |
| `class_names=["cat", "dog"]` | `--class-names cat dog` | `class_names="('cat', 'dog')"` |
| `roles={"gt": "label_map"}` | `--roles gt=label_map` | `mask=gt`, for segmentation |
| `palette={"crop": (0, 255, 0)}` | `--palette crop=0,255,0` | `palette.crop=0,255,0` |
| `box_format="xywh"` | `--box-format xywh` | `box_format=xywh`, for detection |
| `keypoint_names=["nose", "chin"]` | `--keypoint-names nose chin` | None |
| `encoding="cp1250"` | `--encoding cp1250` | `encoding=cp1250` |
| `store_size=256` | `--store-size 256` | `photos.store_size=256` |
| `skip_bad_files=True` | `--skip-bad-files` | `photos.skip_bad_files=True` |
| `use_exif=False` | `--no-use-exif` | `photos.use_exif=False` |
| `pixel_range=(0, 4095)` | `--pixel-range 0 4095` | `pixel_range="(0, 4095)"` |
| `cache_limit=20e9` | `--cache-limit 20e9` | `cache_limit=20e9` |

`files` and `palette` also accept a whole Python dict in quotes, both as a flag and as a config field. When
the files are ambiguous, both commands print their suggestions as flags instead of as calls to `load`.
"""

import argparse
import ast
import shlex
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

# These flags reach `load` just as argparse gives them.
_PLAIN_OPTIONS = (
    *("data_dir", "ignore", "image", "label", "caption", "caption_lines", "group", "class_names", "encoding"),
    *("store_size", "skip_bad_files", "use_exif", "pixel_range", "cache_limit"),
    *("box_format", "keypoint_names"),
)
_DICT_STARTS = ('{"', "{'")  # A path template may start with a brace too, but never with these.


def add_load_options(command: argparse.ArgumentParser) -> None:
    """Adds a flag for each keyword argument of `load`, except `check_input`.

    Args:
        command: The parser that gets the flags.
    """

    def add(flag: str, text: str, **options: Any) -> None:
        command.add_argument(flag, help=text, **options)

    def add_list(flag: str, metavar: str, text: str) -> None:
        add(flag, text, nargs="+", action="extend", metavar=metavar)

    add("--data-dir", "the folder that holds a named data set's files")
    add_list("--files", "[FIELD=]TEMPLATE", "where the files are, such as '{label}/{split}/*.jpg'")
    add_list("--splits", "SPLIT=FILE", "each split's text file or pattern, or a table's column of splits")
    add_list("--ignore", "PATTERN", "files to leave out, such as 'doc/**'")
    add("--image", "the column that holds the images, if that is not evident")
    add("--label", 'the column that holds the labels, or several with commas between them, or "" for none')
    add("--caption", 'the column that holds the captions, if that is not evident, or "" for none')
    add("--caption-lines", "read each line of a text as a caption", action="store_true", default=None)
    add("--group", "the column whose values a held-out split never divides")
    add_list("--class-names", "NAME", "the classes, in label order")
    add_list("--roles", "COLUMN=ROLE", "the roles of other columns, such as mask=label_map")
    add_list("--palette", "CLASS=COLOUR", "the masks' classes in order, such as soil=0,0,0 crop=0,255,0")
    add("--box-format", 'what the four numbers of a box are, such as xywh, or "" to read no boxes')
    add_list("--keypoint-names", "NAME", "the keypoints, such as nose left_eye right_eye")
    add("--encoding", "the encoding of text files, and of the names in a zip")
    add("--store-size", "shrink larger images to this short side in the store", type=int)
    add("--skip-bad-files", "leave out unreadable images and rows", action="store_true", default=None)
    add("--use-exif", "whether EXIF tags turn images upright", action=argparse.BooleanOptionalAction)
    add("--pixel-range", "the values of black and white", nargs=2, type=float, metavar=("LOW", "HIGH"))
    add("--cache-limit", "stream a bucket's store, with a cache such as 20e9", type=float, metavar="BYTES")


def load_options(args: Namespace) -> dict[str, Any]:
    """Returns the keyword arguments of `load` that were given as flags.

    Args:
        args: The parsed arguments of a parser that was passed to `add_load_options`.

    Raises:
        ValueError: If the value of a flag is malformed.
    """
    options = {name: getattr(args, name) for name in _PLAIN_OPTIONS}
    if args.files:
        has_fields = any(text.startswith(("image=", *_DICT_STARTS)) for text in args.files)
        options["files"] = _parse_dict("--files", args.files) if has_fields else args.files
    if args.splits:
        is_a_column = len(args.splits) == 1 and "=" not in args.splits[0] and "{" not in args.splits[0]
        options["splits"] = args.splits[0] if is_a_column else _parse_dict("--splits", args.splits)
    if args.roles:
        options["roles"] = _parse_dict("--roles", args.roles)
    if args.palette:
        options["palette"] = {
            name: _parse_literal("--palette", colour) if isinstance(colour, str) else colour
            for name, colour in _parse_dict("--palette", args.palette).items()
        }
    return {name: value for name, value in options.items() if value is not None}


def _parse_dict(flag: str, texts: Sequence[str]) -> dict[str, Any]:
    """Parses a Python dict, or NAME=VALUE pairs. A name that comes more than once gets a list of values."""
    if texts[0].startswith(_DICT_STARTS):
        return _parse_literal(flag, " ".join(texts))
    values: dict[str, list[str]] = {}
    for text in texts:
        if "=" not in text:
            raise ValueError(f"{flag} takes NAME=VALUE, not {text!r}. Put the data set's path before it.")
        name, value = text.split("=", 1)
        values.setdefault(name, []).append(value)
    return {name: given[0] if len(given) == 1 else given for name, given in values.items()}


def _parse_literal(flag: str, text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ValueError(f"{flag} cannot read {text!r}. --help shows how it is written.") from None


def as_flags(arguments: Mapping[str, Any]) -> str:
    """Returns keyword arguments of `load` as command-line flags, quoted for a shell.

    Args:
        arguments: The keyword arguments, such as `{"label": "species"}`.
    """
    words = []
    for name, value in arguments.items():
        prefix = "--no-" if value is False else "--"
        words += [prefix + name.replace("_", "-"), *_flag_values(name, value)]
    return shlex.join(words)


def _flag_values(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return []
    if isinstance(value, Mapping):
        lists = {key: given if isinstance(given, list) else [given] for key, given in value.items()}
        return [f"{key}={_with_commas(each)}" for key, given in lists.items() for each in given]
    if name in ("label", "caption") and not isinstance(value, str):
        return [",".join(value)]
    return list(map(str, value)) if isinstance(value, list | tuple | range) else [str(value)]


def _with_commas(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)

"""Defines the command-line flags that stand for `load`'s arguments."""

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
    """Adds a flag for each of `load`'s arguments."""

    def add(flag: str, text: str, **options: Any) -> None:
        command.add_argument(flag, help=text, **options)

    def add_list(flag: str, metavar: str, text: str) -> None:
        add(flag, text, nargs="+", action="extend", metavar=metavar)

    add("--data-dir", "the folder that holds a named data set's files")
    add_list("--files", "[FIELD=]TEMPLATE", "where the files are, such as '{label}/{split}/*.jpg'")
    add_list("--splits", "SPLIT=LIST", "each split's list or pattern, or a table's column of splits")
    add_list("--ignore", "PATTERN", "files to leave out, such as 'doc/**'")
    add("--image", "the column that holds the images, if that is not evident")
    add("--label", 'the column that holds the labels, or several with commas between them, or "" for none')
    add("--caption", 'the column that holds the captions, if that is not evident, or "" for none')
    add("--caption-lines", "take each line of a text for a caption", action="store_true", default=None)
    add("--group", "the column whose values a held-out split never divides")
    add_list("--class-names", "NAME", "the classes, in label order")
    add_list("--roles", "COLUMN=ROLE", "the kinds of other columns, such as mask=label_map")
    add_list("--palette", "CLASS=COLOUR", "the masks' classes in order, such as soil=0,0,0 crop=0,255,0")
    add("--box-format", 'what the four numbers of a box are, such as xywh, or "" to read no boxes')
    add_list("--keypoint-names", "NAME", "the keypoints, such as nose left_eye right_eye")
    add("--encoding", "the encoding of text files, and of the names in a zip")
    add("--store-size", "shrink larger photos to this short side in the store", type=int)
    add("--skip-bad-files", "leave out unreadable photos and rows", action="store_true", default=None)
    add("--use-exif", "whether EXIF tags turn photos upright", action=argparse.BooleanOptionalAction)
    add("--pixel-range", "the values of black and white", nargs=2, type=float, metavar=("LOW", "HIGH"))
    add("--cache-limit", "stream a bucket's store, with a cache such as 20e9", type=float, metavar="BYTES")


def load_options(args: Namespace) -> dict[str, Any]:
    """Returns the arguments of `load` that were given as flags."""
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
    """Returns `load`'s arguments as the flags that give them, quoted for a shell."""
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
    if name == "label" and not isinstance(value, str):
        return [",".join(value)]
    return list(map(str, value)) if isinstance(value, list | tuple | range) else [str(value)]


def _with_commas(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)

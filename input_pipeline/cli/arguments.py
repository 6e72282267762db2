"""Defines the flags that stand for `load`'s arguments, and turns parsed flags into sources and loaders."""

import argparse
import ast
import runpy
import shlex
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from input_pipeline import recipes
from input_pipeline.formats.load import OpenDataset
from input_pipeline.loading.loader import Loader
from input_pipeline.recipes.image_classification import usual_geometry
from input_pipeline.schema import full_range, unknown_name
from input_pipeline.sources.source import Source
from input_pipeline.support import declare_tensors
from input_pipeline.transforms.base import chain
from input_pipeline.transforms.color import normalize

RECIPES = ("classification", "transfer", "lra", "color_mnist", "denoising", "contrastive", "segmentation")

# These flags reach `load` just as argparse gives them.
_PLAIN_OPTIONS = (
    *("data_dir", "ignore", "image", "label", "caption", "caption_lines", "group", "class_names", "encoding"),
    *("store_size", "skip_bad_files", "use_exif", "pixel_range", "cache_limit"),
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


def dataset_of(args: Namespace) -> OpenDataset:
    """Returns the data set that the arguments name. It is kept in `args`, so it is recognised only once."""
    if "dataset" not in args:
        args.dataset = OpenDataset(args.name, [args.split or ""], **load_options(args))
    return args.dataset


def splits_of(args: Namespace) -> Sequence[str]:
    """Returns the split that `--split` names, or else all of the data set's splits."""
    return [args.split] if args.split else dataset_of(args).splits


def source_of(args: Namespace, split: str, **overrides: Any) -> Source:
    """Loads one split. `overrides` are arguments of `load` that replace the flags."""
    if overrides:
        return OpenDataset(args.name, [split], **load_options(args) | overrides).load(split)
    return dataset_of(args).load(split)


def default_source(args: Namespace) -> Source:
    """Loads the split that `--split` names, or else "train", or else the first split."""
    splits = splits_of(args)
    return source_of(args, "train" if "train" in splits else splits[0])


def names_a_loader(args: Namespace) -> bool:
    return ".py:" in args.name


def loader_of(args: Namespace) -> Loader:
    """Returns the user's own loader, or a recipe's training loader.

    If no recipe is named, the loader has the transform of `classification`, which needs no labels.
    """
    if names_a_loader(args):
        return _users_loader(*args.name.rsplit(":", 1))
    if args.recipe is None:
        source = declare_tensors(default_source(args))
        augment, _ = usual_geometry(recipes.split_sources({"train": source}))
        transform = chain(augment, normalize()) if full_range(source.info) else augment
        return Loader(source, args.batch_size, seed=args.seed, transform=transform)
    # A recipe that gets only the name splits the data itself, and so gives the batches that training gets.
    data: Any = args.name
    if args.split:
        data = {"train": default_source(args)}
    elif load_options(args).keys() - {"data_dir"}:
        data = recipes.split_sources(args.name, **load_options(args))
    make_recipe = getattr(recipes, args.recipe)
    return make_recipe(data, batch_size=args.batch_size, seed=args.seed, data_dir=args.data_dir).train


def _users_loader(file: str, name: str) -> Loader:
    sys.path.append(str(Path(file).parent))  # The file can then import its neighbours, as a script can.
    names = runpy.run_path(file)
    if name not in names:
        raise unknown_name(f"name in {file}:", name, (each for each in names if not each.startswith("_")))
    found = names[name]() if callable(names[name]) else names[name]
    if isinstance(found, recipes.Recipe):
        return found.train
    if not isinstance(found, Loader):
        raise ValueError(f"{name} in {file} gives a {type(found).__name__}. Name a Loader or a recipe.")
    return found

"""From the command line's arguments to sources and loaders."""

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
from input_pipeline.transforms.base import chain
from input_pipeline.transforms.color import normalize

# The flags that stand for `load`'s arguments.


_PLAIN = (
    *("data_dir", "ignore", "image", "label", "group", "class_names", "encoding"),
    *("store_size", "skip_bad_files", "use_exif", "pixel_range", "cache_limit"),
)


def add_load_options(command: argparse.ArgumentParser) -> None:
    def add(flag: str, about: str, **options: Any) -> None:
        command.add_argument(flag, help=about, **options)

    def add_several(flag: str, metavar: str, about: str) -> None:
        add(flag, about, nargs="+", action="extend", metavar=metavar)

    add("--data-dir", "where a named data set's files are")
    add_several("--files", "[FIELD=]TEMPLATE", "where the files lie, such as '{label}/{split}/*.jpg'")
    add_several("--splits", "SPLIT=LIST", "each split's list or pattern; or a table's column of splits")
    add_several("--ignore", "PATTERN", "files to leave out, such as 'doc/**'")
    add("--image", "the column that holds the images, where that is not evident")
    add("--label", 'the one that holds the labels; several between commas; "" for none')
    add("--group", "the column whose values a held-out split never divides")
    add_several("--class-names", "NAME", "the classes, in label order")
    add_several("--roles", "COLUMN=ROLE", "the columns that move with the image, such as mask=label_map")
    add_several("--palette", "CLASS=COLOUR", "the masks' classes in order, such as soil=0,0,0 crop=0,255,0")
    add("--encoding", "that of text files, and of the names in a zip")
    add("--store-size", "store larger photos at this short side", type=int)
    add("--skip-bad-files", "leave out unreadable photos and rows", action="store_true", default=None)
    add("--use-exif", "whether EXIF tags turn photos upright", action=argparse.BooleanOptionalAction)
    add("--pixel-range", "black and white, of deep images", nargs=2, type=float, metavar=("LOW", "HIGH"))
    add("--cache-limit", "read a bucket's store in place, such as 20e9", type=float, metavar="BYTES")


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments of `load` that were given."""
    options = {name: getattr(args, name) for name in _PLAIN}
    if args.files:
        has_fields = any(text.startswith(("image=", '{"', "{'")) for text in args.files)
        options["files"] = _dict("--files", args.files) if has_fields else args.files
    if args.splits:
        is_a_column = len(args.splits) == 1 and not {"=", "{"} & {*args.splits[0]}
        options["splits"] = args.splits[0] if is_a_column else _dict("--splits", args.splits)
    if args.roles:
        options["roles"] = _dict("--roles", args.roles)
    if args.palette:
        colours = _dict("--palette", args.palette).items()
        options["palette"] = {
            name: _literal("--palette", x) if isinstance(x, str) else x for name, x in colours
        }
    return {name: value for name, value in options.items() if value is not None}


def _dict(flag: str, texts: Sequence[str]) -> dict[str, Any]:
    """Reads NAME=VALUE pairs, where a name that comes again adds a value; or a dict as Python writes it."""
    if texts[0].startswith(('{"', "{'")):
        return _literal(flag, " ".join(texts))
    values = dict[str, list[str]]()
    for name, equals, value in (text.partition("=") for text in texts):
        if not equals:
            raise ValueError(f"{flag} takes NAME=VALUE, not {name!r}. Put the data set's path before it.")
        values.setdefault(name, []).append(value)
    return {name: own[0] if len(own) == 1 else own for name, own in values.items()}


def _literal(flag: str, text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ValueError(f"{flag} cannot read {text!r}. --help shows how it is written.") from None


def as_flags(arguments: Mapping[str, Any]) -> str:
    """Returns `load`'s arguments as the flags that give them."""
    words = []
    for name, value in arguments.items():
        flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
        if isinstance(value, Mapping):
            value = [
                f"{key}={_text(x)}"
                for key, own in value.items()
                for x in (own if isinstance(own, list) else [own])
            ]
        elif name == "label" and not isinstance(value, str):
            value = ",".join(value)
        values = (
            value if isinstance(value, list | tuple | range) else [] if isinstance(value, bool) else [value]
        )
        words += [flag, *map(str, values)]
    return shlex.join(words)


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


# From the command line's arguments to sources and loaders.


RECIPES = ("classification", "transfer", "lra", "color_mnist", "denoising", "contrastive", "segmentation")


def dataset_of(args: Namespace) -> OpenDataset:
    """Returns the data set that the arguments name. It is recognised only once."""
    if "dataset" not in args:
        args.dataset = OpenDataset(args.name, **load_options(args))
    return args.dataset


def splits_of(args: Namespace) -> Sequence[str]:
    return [args.split] if args.split else dataset_of(args).splits


def source_of(args: Namespace, split: str, **changes: Any) -> Source:
    dataset = OpenDataset(args.name, **load_options(args) | changes) if changes else dataset_of(args)
    return dataset.load(split)


def first_source(args: Namespace) -> Source:
    splits = splits_of(args)
    return source_of(args, "train" if "train" in splits else splits[0])


def names_a_loader(args: Namespace) -> bool:
    return ".py:" in args.name


def loader_of(args: Namespace) -> Loader:
    """With no recipe named, it has `classification`'s transform, which needs no labels."""
    if names_a_loader(args):
        return _users_loader(*args.name.rsplit(":", 1))
    if args.recipe is None:
        source = first_source(args)
        augment, _ = usual_geometry(recipes.split_sources({"train": source}))
        transform = chain(augment, normalize()) if full_range(source.info) else augment
        return Loader(source, args.batch_size, seed=args.seed, transform=transform)
    # Left to split a name by itself, a recipe gives the very batches that training does.
    data: Any = args.name
    if args.split:
        data = {"train": first_source(args)}
    elif load_options(args).keys() - {"data_dir"}:
        data = recipes.split_sources(args.name, **load_options(args))
    return getattr(recipes, args.recipe)(
        data, batch_size=args.batch_size, seed=args.seed, data_dir=args.data_dir
    ).train


def _users_loader(file: str, name: str) -> Loader:
    sys.path.append(str(Path(file).parent))  # as it would be, run as a script
    names = runpy.run_path(file)
    if name not in names:
        raise unknown_name(f"name in {file}:", name, (each for each in names if not each.startswith("_")))
    found = names[name]() if callable(names[name]) else names[name]
    found = found.train if isinstance(found, recipes.Recipe) else found
    if not isinstance(found, Loader):
        raise ValueError(f"{name} in {file} gives a {type(found).__name__}. Name a Loader or a recipe.")
    return found

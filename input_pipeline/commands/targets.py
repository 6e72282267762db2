"""From the command line's arguments to sources and loaders."""

import runpy
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from input_pipeline import recipes
from input_pipeline.base.errors import unknown_name
from input_pipeline.base.schema import full_range
from input_pipeline.commands.flags import load_options
from input_pipeline.datasets.load import OpenDataset
from input_pipeline.loading.loader import Loader
from input_pipeline.recipes.image_classification import usual_geometry
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import chain
from input_pipeline.transforms.pixels import normalize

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

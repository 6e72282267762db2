"""Turns parsed flags into sources and loaders."""

import runpy
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from input_pipeline import recipes
from input_pipeline.formats.flags import load_options
from input_pipeline.formats.load import OpenDataset
from input_pipeline.loading.loader import Loader
from input_pipeline.recipes.image_classification import usual_geometry
from input_pipeline.schema import full_range, holds_latents, unknown_name
from input_pipeline.sources.source import Source
from input_pipeline.support import declare_tensors
from input_pipeline.transforms.base import chain
from input_pipeline.transforms.color import normalize
from input_pipeline.transforms.latents import sample_latents

RECIPES = (
    "classification",
    "transfer",
    "lra",
    "color_mnist",
    "denoising",
    "latent_diffusion",
    "contrastive",
    "siglip",
    "segmentation",
    "detection",
)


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

    If no recipe is named, the loader has the transform of `classification`, which needs no labels, or for a
    cache of latents, `sample_latents`.
    """
    if names_a_loader(args):
        return _users_loader(*args.name.rsplit(":", 1))
    if args.recipe is None:
        source = declare_tensors(default_source(args))
        if holds_latents(source.info):
            return Loader(source, args.batch_size, seed=args.seed, transform=sample_latents())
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

"""Reads a config's fields about data: its sources, its order of examples, and the fields with no effect."""

import ast
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

import input_pipeline as ip
from input_pipeline.support import (
    NAMES,
    declare_tensors,
    is_path,
    is_split_string,
    steps_within,
    unknown_name,
)

# The config fields that are passed to `ip.load` under their own names.
LOAD_OPTIONS = (
    "files",
    "ignore",
    "image",
    "label",
    "caption",
    "caption_lines",
    "group",
    "class_names",
    "palette",
    "encoding",
    "pixel_range",
    "cache_limit",
    "data_dir",
)
SPLITS = ("train", "validation", "test")

_ORDER_NAMES = sorted(set(ip.orders.__all__) - {"Order"})  # type: ignore[attr-defined]


def load_sources(config: ConfigDict, slices: Mapping[str, str] | None = None, **load_options: Any) -> Any:
    """Returns a source for each split of the config's data set.

    Boxes are read only for a task that passes `box_format`. No built-in task reads a field such as "bbox"
    that has no role. Such fields are declared as tensors, so that they do not prevent crops and flips.

    Args:
        config: The run's config.
        slices: The split strings of a named data set.
        **load_options: More arguments for `ip.load`.
    """
    options = {name: config[name] for name in LOAD_OPTIONS} | dict(config.photos)
    options |= {"box_format": "", **load_options}
    if isinstance(config.files, tuple | list) and not all(isinstance(each, str) for each in config.files):
        options["files"] = dict(config.files)  # A config keeps a dict as pairs.
    splits = slices or _split_lists(config) or config.splits.column
    hold_out = config.hold_out or "hashed"
    sources = ip.recipes.split_sources(config.dataset, splits, hold_out=hold_out, **options)
    sources.update({split: declare_tensors(source) for split, source in sources.items()})
    return sources


def _split_lists(config: ConfigDict) -> dict[str, Any]:
    """Returns the fields of `config.splits` that name list files or patterns, instead of split strings."""
    if not is_path(config.dataset):
        return {}
    values = {name: config.splits[name] for name in (*SPLITS, "unassigned")}
    return {name: value for name, value in values.items() if value and not is_split_string(value)}


def resize_options(config: ConfigDict) -> dict[str, Any]:
    """Returns the arguments with which a recipe brings all images to one size."""
    return {"image_size": config.image_size, "crop": config.crop, "antialias": config.antialias}


def bilinear_resizes(*transforms: ip.Transform) -> list[Any]:
    """Returns the steps whose pixels depend on their `antialias` argument."""
    resizes = (
        ip.resize | ip.random_resized_crop | ip.random_scale | ip.resize_with_pad | ip.large_scale_jitter
    )
    steps = steps_within(*transforms)
    return [step for step in steps if isinstance(step, resizes) and step.method == "bilinear"]


def unused_data_fields(
    config: ConfigDict, data: ip.recipes.Recipe, *, takes_slices: bool = False
) -> dict[str, str]:
    """Returns the fields about data that have no effect on a run, each with the reason.

    Args:
        config: The run's config.
        data: The recipe that the task made from it.
        takes_slices: Whether the task reads a named data set's split strings from `config.splits`.
    """
    unused = _unused_splits(config, takes_slices)
    if not config.get("image_size"):
        unused["crop"] = "there is no image_size"
    if not any(step.antialias == config.antialias for step in bilinear_resizes(data.train.transform)):
        unused["antialias"] = "this run does not resize, or its resize has a fixed filter"
    if not (data.info.encoded or is_path(config.dataset)):
        unused["photos"] = "the data set does not hold encoded images"
    elif config.dataset.lower().endswith((".npz", ".npy")):
        unused |= dict.fromkeys(["photos.store_size", "photos.use_exif"], "the images are arrays")
    return unused


def _unused_splits(config: ConfigDict, takes_slices: bool) -> dict[str, str]:
    if not is_path(config.dataset):
        names = ["hold_out", "splits.column", "splits.unassigned"]
        if not (takes_slices and config.dataset in NAMES):
            names.append("splits")
        return dict.fromkeys(names, f"{config.dataset} has its own splits")
    lists = _split_lists(config)
    reason = f"a split string is only for {', '.join(NAMES)}, and this is not a file or pattern"
    return {f"splits.{name}": reason for name in SPLITS if config.splits[name] and name not in lists}


def parse_order(text: str | None) -> ip.orders.Order | None:
    """Parses `config.order`, which is written as the call that makes it: "blocks", or "repeated(3)"."""
    text = (text or "").strip()
    if not text:
        return None
    name = text.partition("(")[0].strip()
    if name not in _ORDER_NAMES:
        raise unknown_name("order", name, _ORDER_NAMES)
    try:
        call = ast.parse(text if "(" in text else f"{text}()", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise SyntaxError("it is more than one call")
        keywords = {str(each.arg): _parse_argument(each.value) for each in call.keywords}
        return getattr(ip.orders, name)(*map(_parse_argument, call.args), **keywords)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot use config.order={text!r}: {str(error).rstrip('.')}. Write it like balanced, "
            "balanced(site), weighted(weight), repeated(3) or mixture([0.7, 0.3])."
        ) from None


def _parse_argument(node: ast.expr) -> object:
    """Reads a literal, or a field's name without quotes, since a shell would remove them."""
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)

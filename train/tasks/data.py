"""The config's `order`, which is written as the call that makes it: "blocks", or "repeated(3)"."""

import ast
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

import input_pipeline as ip
from input_pipeline.support import NAMES, is_path, is_split_string, unknown_name

# Loads the data set that a config describes.


_OF_FILES = ("files", "ignore", "image", "label", "group", "class_names", "palette", "encoding")
OPTIONS = (*_OF_FILES, "pixel_range", "cache_limit", "data_dir")


def sources(config: ConfigDict, slices: Mapping[str, str] | None = None, **more: Any) -> Any:
    """Returns a source for each split. `slices` are the split strings of a named data set."""
    options = {name: config[name] for name in OPTIONS} | dict(config.photos) | more
    if isinstance(config.files, tuple | list) and not all(isinstance(each, str) for each in config.files):
        options["files"] = dict(config.files)
    splits = slices or _lists(config) or config.splits.column
    return ip.recipes.split_sources(config.dataset, splits, hold_out=config.hold_out or "hashed", **options)


def _lists(config: ConfigDict) -> dict[str, Any]:
    """Returns the fields of `splits` that give lists or patterns."""
    names = ("train", "validation", "test", "unassigned") if is_path(config.dataset) else ()
    return {name: own for name in names if (own := config.splits[name]) and not is_split_string(own)}


def _unused_splits(config: ConfigDict, takes_slices: bool) -> dict[str, str]:
    """Returns the fields of `splits` that have no effect, each with the reason."""
    if not is_path(config.dataset):
        unused = ["hold_out", "splits.column", "splits.unassigned"]
        unused += [] if takes_slices and config.dataset in NAMES else ["splits"]
        return dict.fromkeys(unused, f"{config.dataset} has its own splits")
    reason = f"a split string is only for {', '.join(NAMES)}, and this is no list or pattern"
    unset = [
        name for name in ("train", "validation", "test") if name not in _lists(config) and config.splits[name]
    ]
    return {f"splits.{name}": reason for name in unset}


def sizing(config: ConfigDict) -> dict[str, Any]:
    return {"image_size": config.image_size, "crop": config.crop}


def unused_fields(config: ConfigDict, info: ip.Info, *, takes_slices: bool = False) -> dict[str, str]:
    unused = {} if config.get("image_size") else {"crop": "there is no image_size"}
    unused |= _unused_splits(config, takes_slices)
    if not (info.encoded or is_path(config.dataset)):
        unused["photos"] = "the images are not photos"
    elif config.dataset.lower().endswith((".npz", ".npy")):
        unused |= dict.fromkeys(["photos.store_size", "photos.use_exif"], "the images are arrays")
    return unused


# The config's `order`, which is written as the call that makes it: "blocks", or "repeated(3)".


_NAMES = sorted(set(ip.orders.__all__) - {"Order"})  # type: ignore[attr-defined]


def order_of(written: str | None) -> ip.orders.Order | None:
    if not (text := (written or "").strip()):
        return None
    if (name := text.partition("(")[0].strip()) not in _NAMES:
        raise unknown_name("order", name, _NAMES)
    try:
        call = ast.parse(text if "(" in text else f"{text}()", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise SyntaxError("it is more than one call")
        keywords = {str(each.arg): _value(each.value) for each in call.keywords}
        return getattr(ip.orders, name)(*map(_value, call.args), **keywords)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot use config.order={text!r}: {str(error).rstrip('.')}. Write it like balanced, "
            "balanced(site), weighted(weight), repeated(3) or mixture([0.7, 0.3])."
        ) from None


def _value(node: ast.expr) -> object:
    """A field's name needs no quotes, which a shell would take away."""
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)

"""The config's fields that say how to load its data set. A run of an earlier release lacks some."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

import input_pipeline as ip
from input_pipeline.support import is_path

FREE_FIELDS = ("photos.check_input",)


def sources(config: ConfigDict, splits: Mapping[str, str] | None = None, **more: Any) -> Any:
    choices = {
        name: config.get(name) for name in ("image", "label", "class_names", "pixel_range", "cache_limit")
    }
    options = {"data_dir": config.data_dir, **choices, **config.get("photos", {})}
    return ip.recipes.split_sources(config.dataset, splits, **options, **more)


def sizing(config: ConfigDict) -> dict[str, Any]:
    return {"image_size": config.get("image_size"), "crop": config.get("crop", False)}


def unused_fields(config: ConfigDict, info: ip.Info) -> dict[str, str]:
    unused = {} if config.get("image_size") else {"crop": "there is no image_size"}
    if not (info.encoded or is_path(config.dataset)):
        unused |= dict.fromkeys(["photos.store_size", "photos.skip_bad_files"], "the images are not photos")
    return unused

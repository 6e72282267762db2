"""Loads the data set that a config describes."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

import input_pipeline as ip
from input_pipeline.support import is_path

OPTIONS = ("image", "label", "class_names", "pixel_range", "cache_limit", "data_dir")


def sources(config: ConfigDict, splits: Mapping[str, str] | None = None, **more: Any) -> Any:
    options = {name: config[name] for name in OPTIONS}
    return ip.recipes.split_sources(config.dataset, splits, **options, **config.photos, **more)


def sizing(config: ConfigDict) -> dict[str, Any]:
    return {"image_size": config.image_size, "crop": config.crop}


def unused_fields(config: ConfigDict, info: ip.Info) -> dict[str, str]:
    unused = {} if config.get("image_size") else {"crop": "there is no image_size"}
    if not (info.encoded or is_path(config.dataset)):
        unused["photos"] = "the images are not photos"
    elif config.dataset.lower().endswith((".npz", ".npy")):
        unused |= dict.fromkeys(["photos.store_size", "photos.use_exif"], "the images are arrays")
    return unused

"""A config file whose variant is a workdir: it gives that run's own config."""

from typing import Any

from ml_collections import ConfigDict, config_dict

from input_pipeline import support
from train.errors import RunError
from train.records import workdir

# JSON's null has no type. A flag for one of these is read as a value, and for any other as text.
_NOT_TEXT = {"image_size", "store_size", "resize_size", "crop_size", "per_class", "mixup_alpha"}
_NOT_TEXT |= {"color_strength", "class_names", "pixel_range", "use_exif", "keep_best"}


def get_config(folder: str) -> ConfigDict:
    saved = workdir.read_config(support.local_path(folder))
    if saved is None:
        raise RunError(
            f"{folder} holds no run: it has no {workdir.CONFIG}. Check --workdir, or give --config."
        )
    # These may be set when a run resumes, so they need their types even where it has none.
    absent = {"accumulation_steps": 1, "fsdp": False, "num_epochs": config_dict.placeholder(float)}
    absent["cache_limit"] = config_dict.placeholder(float)
    config = _restored(
        {name: value for name, value in saved.items() if not (name in absent and value is None)}
    )
    config.update({name: value for name, value in absent.items() if name not in config})
    return config


def _restored(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return ConfigDict({key: _restored(each, key) for key, each in value.items()})
    if value is None:
        return config_dict.placeholder(object if name in _NOT_TEXT else str)
    return tuple(value) if isinstance(value, list) else value

"""A config file whose variant is a workdir: it gives that run's own config."""

from typing import Any

from ml_collections import ConfigDict, config_dict

from input_pipeline.base import buckets
from train.errors import RunError
from train.records import workdir

_OPTIONAL_TYPES = {
    **dict.fromkeys(["image_size", "store_size", "per_class", "resize_size", "crop_size"], int),
    "mixup_alpha": float,
}  # JSON's null has no type; all others are strings


def get_config(folder: str) -> ConfigDict:
    saved = workdir.read_config(buckets.local_path(folder))
    if saved is None:
        raise RunError(
            f"{folder} holds no run: it has no {workdir.CONFIG}. Check --workdir, or give --config."
        )
    return _restored("", saved)


def _restored(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return ConfigDict({key: _restored(key, each) for key, each in value.items()})
    if value is None:
        return config_dict.placeholder(_OPTIONAL_TYPES.get(name, str))
    return tuple(value) if isinstance(value, list) else value

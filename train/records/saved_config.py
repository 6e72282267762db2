"""A config file whose variant is a workdir: it gives that run's own config."""

from typing import Any

from ml_collections import ConfigDict, config_dict

from input_pipeline import support
from train.errors import RunError
from train.records import workdir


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


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return ConfigDict({key: _restored(each) for key, each in value.items()})
    if value is None:
        return config_dict.placeholder(str)  # JSON's null has no type, and of these only paths may change
    return tuple(value) if isinstance(value, list) else value

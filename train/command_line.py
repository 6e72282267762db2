"""The --config flag, parsed so that a mistake gets one line instead of a traceback."""

import difflib
import logging
import sys
from pathlib import Path
from typing import Any

from absl import flags
from absl import logging as absl_logging
from ml_collections import ConfigDict, config_flags

from train import saved_config
from train.errors import RunError
from train.settings import flatten

_CONFIG = config_flags.DEFINE_config_file("config", None, "The experiment, such as configs/cifar10.py.")
_DEBUG = flags.DEFINE_bool("debug", False, "Show tracebacks, and the libraries' own logs.")
flags.declare_key_flag("config")


def config() -> ConfigDict:
    return _CONFIG.value


def parse(argv: list[str]) -> list[str]:
    overrides = [arg for arg in argv[1:] if arg.startswith("--config.")]
    try:
        chosen = _argument(argv, "--config")
        if not chosen and (folder := _argument(argv, "--workdir")):
            saved_config.get_config(folder)  # fails here with its own message, if there is no run
            chosen = f"{saved_config.__file__}:{folder}"
            argv = [argv[0], f"--config={chosen}", *argv[1:]]
        if chosen:
            _check_fields(chosen, overrides)
        extra = flags.FLAGS(argv)[1:]
        if extra or not chosen:
            stray = f"Unexpected argument {extra[0]!r}. " if extra else ""
            raise ValueError(f"{stray}Name an experiment like this: --config=configs/cifar10.py")
    except (flags.Error, RunError, ValueError, TypeError, SyntaxError) as error:
        sys.exit(f"Error: {str(error).strip().splitlines()[-1]}")
    return argv[:1]


def _argument(argv: list[str], flag: str) -> str | None:
    for arg, following in zip(argv, [*argv[1:], None], strict=True):
        if arg == flag or arg.startswith(f"{flag}="):
            return arg.partition("=")[2] or following
    return None


def _check_fields(chosen: str, overrides: list[str]) -> None:
    path = Path(chosen.partition(":")[0])
    if not path.is_file():
        shipped = [
            f"configs/{file.name}" for file in (Path(__file__).parents[1] / "configs").glob("[!_]*.py")
        ]
        raise ValueError(f"There is no config file {path}.{_suggest(f'configs/{path.name}', shipped)}")
    defaults: Any = flags.FLAGS["config"].parser.parse(chosen)
    fields = flatten(defaults.to_dict())
    for override in overrides:
        name = override.removeprefix("--config.").partition("=")[0]
        if name.partition("[")[0] not in fields:
            nested = [field for field in fields if field.endswith(f".{name}")]
            raise ValueError(f"The config has no field {name!r}.{_suggest(name, nested or list(fields))}")


def _suggest(name: str, choices: list[str]) -> str:
    near = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    return f" Did you mean {near[0]!r}?" if near else f" Choose from: {', '.join(sorted(choices))}."


def log_plainly() -> None:
    """Shows our own messages bare, and only the libraries' errors."""
    absl_logging.set_verbosity(absl_logging.INFO if _DEBUG.value else absl_logging.ERROR)
    for name in ("train", "input_pipeline"):
        logger = logging.getLogger(name)
        logger.setLevel(logging.DEBUG if _DEBUG.value else logging.INFO)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False

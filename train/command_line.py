"""The --config flag, parsed so that a mistake gets one line instead of a traceback."""

import contextvars
import difflib
import logging
import sys
from pathlib import Path
from typing import Any

from absl import flags
from absl import logging as absl_logging
from ml_collections import ConfigDict, config_flags
from ml_collections.config_flags import config_path

from input_pipeline import DataError
from train import shipped, tracebacks
from train.errors import RunError
from train.records import saved_config
from train.settings.fields import flatten

_OUR_LOGGERS = ("train", "input_pipeline")

_CONFIG = config_flags.DEFINE_config_file(
    "config",
    None,
    "The experiment, such as configs/cifar10.py.",
    lock_config=False,
    accept_new_attributes=True,
)  # `_check_fields` lets no new field through but a model's arguments
_DEBUG = flags.DEFINE_bool("debug", False, "Show tracebacks, and the libraries' own logs.")
flags.declare_key_flag("config")


def config() -> ConfigDict:
    return _CONFIG.value


def builds_on_our_editions() -> bool:
    """Whether the config comes from a file of the user's that takes defaults from one of ours."""
    file = Path(config_flags.get_config_filename(flags.FLAGS["config"]).partition(":")[0]).resolve()
    is_ours = file in (*shipped.CONFIGS.values(), Path(saved_config.__file__).resolve())
    return not is_ours and "edition" in config() and "configs._cases" in sys.modules


def config_in_first_edition() -> ConfigDict:
    """The user's file is read again, so that what it works out from our defaults is of that edition too."""
    flag, context = flags.FLAGS["config"], contextvars.copy_context()
    context.run(sys.modules["configs._cases"].FIRST_EDITION_ONLY.set, True)
    again: Any = context.run(flag.parser.parse, config_flags.get_config_filename(flag))
    for path, value in config_flags.get_override_values(flag).items():
        config_path.set_value(path, again, value, accept_new_attributes=True)
    return again


def flagged_fields() -> list[str]:
    """The config's fields that the command line set."""
    names = (name for name in flags.FLAGS if name.startswith("config."))
    return [name.removeprefix("config.").partition("[")[0] for name in names if flags.FLAGS[name].present]


def parse(argv: list[str]) -> list[str]:
    try:
        chosen, argv = _take(argv, "--config")
        if chosen:
            chosen = _located(chosen)
        elif folder := _take(argv, "--workdir")[0]:
            saved_config.get_config(folder)  # fails here with its own message, if there is no run
            chosen = f"{saved_config.__file__}:{folder}"
        with shipped.reading_config(Path((chosen or "").partition(":")[0])):
            if chosen:
                _check_fields(chosen, [arg for arg in argv[1:] if arg.startswith("--config.")])
                argv = [argv[0], f"--config={chosen}", *argv[1:]]  # its fields are flags only after it
            extra = flags.FLAGS(argv)[1:]
        if extra or not chosen:
            stray = f"Unexpected argument {extra[0]!r}. " if extra else ""
            raise ValueError(f"{stray}Name an experiment like this: --config=configs/cifar10.py")
    except (flags.Error, DataError, RunError, ValueError, TypeError, SyntaxError) as error:
        sys.exit(tracebacks.if_the_users(error) or f"Error: {str(error).strip().splitlines()[-1]}")
    return argv[:1]


def _take(argv: list[str], flag: str) -> tuple[str | None, list[str]]:
    """The flag's last value, and the other arguments."""
    value, others, arguments = None, [], iter(argv)
    for arg in arguments:
        if arg.partition("=")[0] == flag:
            value = arg.partition("=")[2] if "=" in arg else next(arguments, None)
        else:
            others.append(arg)
    return value, others


def _located(chosen: str) -> str:
    """Outside a checkout, configs/NAME.py is the one that was installed with us."""
    name, colon, variant = chosen.partition(":")
    if (path := Path(name)).is_file():
        return chosen
    if not (ours := shipped.CONFIGS.get(path.name)):
        choices = [f"configs/{each}" for each in shipped.CONFIGS]
        raise ValueError(f"There is no config file {path}.{_suggest(f'configs/{path.name}', choices)}")
    print(f"There is no file {path}, so the shipped config {ours} is used.", file=sys.stderr)
    return f"{ours}{colon}{variant}"


def _check_fields(chosen: str, overrides: list[str]) -> None:
    defaults: Any = flags.FLAGS["config"].parser.parse(chosen)
    fields = flatten(defaults.to_dict())
    for override in overrides:
        name = override.removeprefix("--config.").partition("=")[0]
        if name.partition("[")[0] not in fields and not (
            name.startswith("model_args.") and "model" in fields
        ):
            nested = [field for field in fields if field.endswith(f".{name}")]
            raise ValueError(f"The config has no field {name!r}.{_suggest(name, nested or list(fields))}")


def _suggest(name: str, choices: list[str]) -> str:
    near = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    return f" Did you mean {near[0]!r}?" if near else f" Choose from: {', '.join(sorted(choices))}."


def log_plainly() -> None:
    """Shows our own messages bare, and only the libraries' errors."""
    absl_logging.set_verbosity(absl_logging.INFO if _DEBUG.value else absl_logging.ERROR)
    if not _DEBUG.value:
        absl_logging.get_absl_handler().addFilter(_is_news)
        sys.unraisablehook, sys.excepthook = map(_past_closed_loops, (sys.unraisablehook, sys.excepthook))
    for name in _OUR_LOGGERS:
        logger = logging.getLogger(name)
        logger.setLevel(logging.DEBUG if _DEBUG.value else logging.INFO)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax logs a traceback for each array that it fails to read or write, and then raises to us."""
    return record.name != "asyncio" and "orbax" not in Path(record.pathname).parts


def _past_closed_loops(hook: Any) -> Any:
    """After one write has failed, TensorStore reports each of the others to an event loop that has gone."""

    def report(*about: Any) -> None:
        if str(about[1] if len(about) > 1 else about[0].exc_value) != "Event loop is closed":
            hook(*about)

    return report


def log_errors_only() -> None:
    for name in _OUR_LOGGERS if not _DEBUG.value else ():
        logging.getLogger(name).setLevel(logging.ERROR)

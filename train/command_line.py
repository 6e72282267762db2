"""Parses the command line, so that a mistake gets one line instead of a traceback, and sets up the log."""

import ast
import contextlib
import logging
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags
from absl import logging as absl_logging
from ml_collections import ConfigDict, config_flags
from ml_collections.config_flags.config_flags import ConfigFileFlagParser

from input_pipeline import DataError
from input_pipeline.support import unknown_name
from train import config as checks
from train import config as descriptions
from train import config as shipped
from train import user_code as tracebacks
from train.config_fields import FIELDS, ORDERED_DICTS, add_defaults, flatten, group_of, to_config
from train.errors import RunError
from train.user_code import OWN_CONFIG, Trust
from train.workdir import saved_config

_OUR_LOGGERS = ("train", "input_pipeline")
_HELP_FLAGS = {"-h", "-?", "--help", "--helpshort"}

_TRUST_CODE = flags.DEFINE_bool("trust_code", False, "Lets the workdir's own model or task be run.")
_DEBUG = flags.DEFINE_bool("debug", False, "Shows tracebacks, and the libraries' own logs.")


def parse(argv: list[str], usage: str) -> tuple[ConfigDict, Trust]:
    """Parses the flags. Returns the config, which is the workdir's without --config, and what may be run."""
    try:
        file, arguments = _take(flags.FLAGS.read_flags_from_files(argv[1:]), "--config")
        folder = _take(arguments, "--workdir")[0]
        config = _read_config_file(file) if file else saved_config(folder) if folder else None
        if _HELP_FLAGS & set(arguments):
            _print_help(usage, config)
        if config is None:
            raise ValueError("Name an experiment like this: --config=configs/cifar10.py. --help says more.")
        overridden = _parse_flags([argv[0], *_with_whole_dicts(arguments)], config)
    except (flags.Error, DataError, RunError, ValueError, TypeError, SyntaxError, OSError) as error:
        sys.exit(tracebacks.if_the_users(error) or f"Error: {str(error).strip().splitlines()[-1]}")
    return flags.FLAGS.config, Trust(OWN_CONFIG.named if file else overridden, _TRUST_CODE.value)


def _take(arguments: list[str], flag: str) -> tuple[str | None, list[str]]:
    """Returns the flag's last value, and the other arguments."""
    value, others, remaining = None, [], iter(arguments)
    for argument in remaining:
        if argument.partition("=")[0] == flag:
            value = argument.partition("=")[2] if "=" in argument else next(remaining, None)
        else:
            others.append(argument)
    return value, others


def _with_whole_dicts(arguments: list[str]) -> list[str]:
    """Gathers flags such as --config.palette.soil=0 into one for the whole dict, in their order."""
    dicts, others = dict[str, dict[str, Any]](), []
    for argument in arguments:
        name, _, text = argument.removeprefix("--config.").partition("=")
        field, dot, key = name.partition(".")
        if not (dot and field in ORDERED_DICTS and argument.startswith("--config.")):
            others.append(argument)
            continue
        dicts.setdefault(field, {})[key] = text
        with contextlib.suppress(ValueError, SyntaxError):
            dicts[field][key] = ast.literal_eval(text)
    return [*others, *(f"--config.{field}={value!r}" for field, value in dicts.items())]


def as_flags(arguments: Mapping[str, Any]) -> str:
    """Returns `load`'s arguments as the flags that set them."""
    values = dict[str, Any]()
    for name, value in arguments.items():
        if name == "splits":
            values |= {"splits.column": value} if isinstance(value, str) else flatten({name: value})
        elif name == "roles" and "label_map" not in value.values():
            return f"in Python, roles={value}"
        elif name == "roles":
            values["mask"] = next(iter(value))
        elif name in ORDERED_DICTS and isinstance(value, Mapping):
            values |= {f"{name}.{key}": each for key, each in value.items()}
        elif name == "label" and not isinstance(value, str):
            values[name] = ",".join(value)
        elif name != "split":
            values[name if name in FIELDS else f"photos.{name}"] = value
    literals = {k: tuple(v) if isinstance(v, list | range) else v for k, v in values.items()}
    return " ".join(f"--config.{name}={shlex.quote(str(value))}" for name, value in literals.items())


def _read_config_file(chosen: str) -> ConfigDict:
    """Reads FILE or FILE:VARIANT. Where there is no such file, configs/NAME.py is the shipped config."""
    name, _, variant = chosen.partition(":")
    path = Path(name)
    if path.is_file():
        config = ConfigFileFlagParser("config", lock_config=False).parse(chosen)
        if not isinstance(config, ConfigDict):
            # If the file raised an OSError, ml_collections returns an object that raises it on any access.
            getattr(config, "task", None)
            raise ValueError(f"get_config in {path} must return a ConfigDict.")
        _add_missing(config.unlock(), to_config(add_defaults({"task": config.get("task")})))
        return config
    choices = [f"configs/{each}.py" for each in shipped.config_names()]
    if not {path.as_posix(), f"configs/{path}"} & set(choices):
        raise ValueError(f"There is no config file {path}. {unknown_name('config', name, choices)}")
    print(f"There is no file {path}, so the shipped config of that name is used.", file=sys.stderr)
    return shipped.shipped_config(f"{path.stem}:{variant}")


def _add_missing(config: ConfigDict, defaults: ConfigDict) -> None:
    """Adds the fields that a file left out, so that flags can set them."""
    for name, default in defaults.items(preserve_field_references=True):
        if name not in config:
            config[name] = default
        elif isinstance(default, ConfigDict) and isinstance(config[name], ConfigDict):
            _add_missing(config[name], default)


def _parse_flags(argv: list[str], config: ConfigDict) -> list[str]:
    """Parses `argv`, with a flag for each field of `config`. Returns the names of the fields that it set."""
    names = {
        x: x.partition("=")[0].partition("[")[0].split(".", 1)[1]
        for x in argv
        if x.startswith(("--config.", "--noconfig."))
    }
    fields = flatten(config.to_dict())
    open_groups = [
        name for name, field in FIELDS.items() if field.default == {} and name.partition(".")[0] in config
    ]
    unknown = [x for x, name in names.items() if name not in fields and not group_of(name, open_groups)]
    argv = [argument for argument in argv if argument not in unknown]
    config_flags.DEFINE_config_dict(
        "config", config, lock_config=False, accept_new_attributes=True, sys_argv=argv
    )
    try:
        extra = flags.FLAGS(argv)[1:]
    except flags.UnrecognizedFlagError as error:
        if error.flagname in fields:
            raise ValueError(
                f"There is no flag --{error.flagname}. Did you mean --config.{error.flagname}?"
            ) from None
        raise
    if unknown:  # Only now, so that the suggestion suits the model that the other flags chose.
        raise ValueError(checks.describe_unknown(names[unknown[0]], flags.FLAGS.config))
    if extra:
        raise ValueError(f"Unexpected argument {extra[0]!r}. Write a field as --config.NAME=VALUE.")
    return list(names.values())


def _print_help(usage: str, config: ConfigDict | None) -> None:
    ours = (flags.FLAGS.module_help(module) for module in (sys.argv[0], "train.main", __name__))
    print(usage, "Flags:", *(text.split("\n", 2)[-1] for text in ours if text), "", sep="\n")
    variants = (
        ", ".join([f"configs/{x}.py", *(f":{v}" for v in shipped.config_module(x).VARIANTS)])
        for x in shipped.config_names()
    )
    print("The shipped configs and their variants:", *variants, sep="\n  ")
    print(
        "\nThe config's fields and their values:"
        if config
        else "\nEvery field. Add --config for one config's values."
    )
    print(descriptions.help_text(config))
    sys.exit(0)


def log_plainly() -> None:
    """Shows our own messages bare, and only the libraries' errors."""
    absl_logging.use_absl_handler()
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

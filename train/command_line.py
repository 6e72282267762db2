"""Parses the flags of `train.main` and sets up logging. A mistake gets a message, not a traceback."""

import ast
import contextlib
import logging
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
from train.config import (
    as_plain_text,
    config_module,
    config_names,
    describe_unknown_field,
    help_text,
    shipped_config,
)
from train.config_fields import FIELDS, ORDERED_DICTS, add_defaults, flag_for, flatten, group_of, to_config
from train.errors import RunError
from train.user_code import OWN_CONFIG, Trust, user_traceback
from train.workdir import saved_config

_OUR_LOGGERS = ("train", "input_pipeline")
_HELP_FLAGS = {"-h", "-?", "--help", "--helpshort"}

_TRUST_CODE = flags.DEFINE_bool(
    "trust_code",
    False,
    "Allows the run to import the code that its workdir names, such as your own model or task. Use it only "
    "for workdirs that you trust.",
)
_DEBUG = flags.DEFINE_bool("debug", False, "Shows full tracebacks, and the logs of other libraries.")


def parse(argv: list[str], usage: str) -> tuple[ConfigDict, Trust]:
    """Parses the flags. It exits after printing the help, or a message about a mistake.

    Args:
        argv: The program's name and its arguments.
        usage: The Markdown text that `--help` starts with.

    Returns:
        The config, which is the workdir's if there is no --config, and which of the user's code may run.
    """
    try:
        file, arguments = _extract_flag(flags.FLAGS.read_flags_from_files(argv[1:]), "--config")
        folder, _ = _extract_flag(arguments, "--workdir")
        config = None
        if file:
            config = _read_config_file(file)
        elif folder:
            config = saved_config(folder)
        if _HELP_FLAGS & set(arguments):
            _print_help_and_exit(usage, config)
        if config is None:
            raise ValueError("Name an experiment like this: --config=configs/cifar10.py. --help says more.")
        overridden = _parse_flags([argv[0], *_merge_dict_flags(arguments)], config)
    except (flags.Error, DataError, RunError, ValueError, TypeError, SyntaxError, OSError) as error:
        sys.exit(user_traceback(error) or f"Error: {str(error).strip().splitlines()[-1]}")
    return flags.FLAGS.config, Trust(OWN_CONFIG.named if file else overridden, _TRUST_CODE.value)


def _extract_flag(arguments: list[str], flag: str) -> tuple[str | None, list[str]]:
    """Returns the flag's last value, and the other arguments."""
    value, others = None, []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, text = argument.partition("=")
        if name == flag:
            value = text if equals else next(remaining, None)
        else:
            others.append(argument)
    return value, others


def _read_config_file(flag_value: str) -> ConfigDict:
    """Reads FILE or FILE:VARIANT. Where there is no such file, configs/NAME.py is the shipped config."""
    name, _, variant = flag_value.partition(":")
    path = Path(name)
    if path.is_file():
        config = ConfigFileFlagParser("config", lock_config=False).parse(flag_value)
        if not isinstance(config, ConfigDict):
            # If the file raised an OSError, ml_collections returns an object that raises it on any access.
            getattr(config, "task", None)
            raise ValueError(f"get_config in {path} must return a ConfigDict.")
        _add_missing_fields(config.unlock(), to_config(add_defaults({"task": config.get("task")})))
        return config
    choices = [f"configs/{each}.py" for each in config_names()]
    if not {path.as_posix(), f"configs/{path}"} & set(choices):
        raise ValueError(f"There is no config file {path}. {unknown_name('config', name, choices)}")
    print(f"Using the installed config {path.stem!r}, as this folder has no {path}.", file=sys.stderr)
    return shipped_config(f"{path.stem}:{variant}")


def _add_missing_fields(config: ConfigDict, defaults: ConfigDict) -> None:
    """Adds the fields that a file left out, so that flags can set them."""
    for name, default in defaults.items(preserve_field_references=True):
        if name not in config:
            config[name] = default
        elif isinstance(default, ConfigDict) and isinstance(config[name], ConfigDict):
            _add_missing_fields(config[name], default)


def _merge_dict_flags(arguments: list[str]) -> list[str]:
    """Merges flags such as --config.palette.soil=0 into one for the whole dict, keeping their order."""
    dicts: dict[str, dict[str, Any]] = {}
    others = []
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


def _parse_flags(argv: list[str], config: ConfigDict) -> list[str]:
    """Parses `argv`, with a flag for each field of `config`. Returns the fields that were replaced."""
    names = {arg: _field_name(arg) for arg in argv if arg.startswith(("--config.", "--noconfig."))}
    fields = flatten(config.to_dict())
    open_groups = [
        name for name, field in FIELDS.items() if field.default == {} and name.partition(".")[0] in config
    ]
    unknown = [arg for arg, name in names.items() if name not in fields and not group_of(name, open_groups)]
    argv = [arg for arg in argv if arg not in unknown]
    config_flags.DEFINE_config_dict(
        "config", config, lock_config=False, accept_new_attributes=True, sys_argv=argv
    )
    try:
        positional = flags.FLAGS(argv)[1:]
    except flags.UnrecognizedFlagError as error:
        if error.flagname in fields:
            raise ValueError(
                f"There is no flag --{error.flagname}. Did you mean --config.{error.flagname}?"
            ) from None
        raise
    if unknown:  # This comes after parsing, so that the suggestion suits the model that the flags chose.
        raise ValueError(describe_unknown_field(names[unknown[0]], flags.FLAGS.config))
    if positional:
        raise ValueError(f"Unexpected argument {positional[0]!r}. Write a field as --config.NAME=VALUE.")
    # A flag such as --config.callbacks[0] leaves the rest of its field as the workdir has it.
    return [name for arg, name in names.items() if "[" not in arg.partition("=")[0]]


def _field_name(flag: str) -> str:
    """Returns the field that a flag sets, such as "unet.widths" for --config.unet.widths[0]=8."""
    return flag.partition("=")[0].partition("[")[0].split(".", 1)[1]


def _print_help_and_exit(usage: str, config: ConfigDict | None) -> None:
    sections = (flags.FLAGS.module_help(module) for module in (sys.argv[0], "train.main", __name__))
    flag_texts = [as_plain_text(text.split("\n", 2)[-1]) for text in sections if text]
    print(as_plain_text(usage), "Flags:", *flag_texts, "", sep="\n")
    print("The shipped configs and their variants:")
    for name in config_names():
        print(f"  configs/{name}.py", *(f":{variant}" for variant in config_module(name).VARIANTS), sep=", ")
    if config:
        print("\nThe config's fields and their values:")
    else:
        print("\nEvery field. Add --config for one config's values.")
    print(help_text(config))
    sys.exit(0)


def as_flags(arguments: Mapping[str, Any]) -> str:
    """Returns keyword arguments of `ip.load` as the command-line flags that set them."""
    values: dict[str, Any] = {}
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
        elif name != "split" and (name, value) != ("box_format", ""):  # Tasks without boxes pass that.
            values[name if name in FIELDS else f"photos.{name}"] = value
    literals = {k: tuple(v) if isinstance(v, list | range) else v for k, v in values.items()}
    return " ".join(flag_for(name, value) for name, value in literals.items())


def set_up_logging() -> None:
    """Shows our own messages without a prefix and, unless --debug is given, only other libraries' errors."""
    absl_logging.use_absl_handler()
    absl_logging.set_verbosity(absl_logging.INFO if _DEBUG.value else absl_logging.ERROR)
    if not _DEBUG.value:
        absl_logging.get_absl_handler().addFilter(_is_worth_showing)
        sys.unraisablehook = _ignoring_closed_event_loops(sys.unraisablehook)
        sys.excepthook = _ignoring_closed_event_loops(sys.excepthook)
    for name in _OUR_LOGGERS:
        logger = logging.getLogger(name)
        logger.setLevel(logging.DEBUG if _DEBUG.value else logging.INFO)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False


def log_errors_only() -> None:
    """Hides our own progress and warnings, unless --debug is given."""
    if not _DEBUG.value:
        for name in _OUR_LOGGERS:
            logging.getLogger(name).setLevel(logging.ERROR)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Filters out the traceback that Orbax logs for each array that fails, as it raises the error too."""
    return record.name != "asyncio" and "orbax" not in Path(record.pathname).parts


def _ignoring_closed_event_loops(hook: Any) -> Any:
    """Wraps an exception hook. After one write fails, TensorStore reports the rest to a closed event loop."""

    def filtered_hook(*arguments: Any) -> None:
        # excepthook gets (type, error, traceback), and unraisablehook gets one object that holds them.
        error = arguments[1] if len(arguments) > 1 else arguments[0].exc_value
        if str(error) != "Event loop is closed":
            hook(*arguments)

    return filtered_hook

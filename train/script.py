"""Training from a script or a notebook, where no command line has set the process up."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from train import run
from train.machines import cpu, hosts
from train.user_code.trust import OWN_CONFIG, Trust


def train_and_evaluate(
    config: ConfigDict,
    workdir: str | Path | None = None,
    *,
    writers: Sequence[Any] = (),
    trust_code: bool = False,
) -> dict[str, Any]:
    """Trains in `workdir`, resuming what is there, and returns what its results.json holds.

    Args:
        config: Such as `shipped_config("cifar10")`. It is left unchanged.
        workdir: A folder or a gs:// address. The default is a new folder in runs/.
        writers: Objects with the methods of CLU's `MetricWriter`. On the first process, each gets the config,
            every logged metric and every picture. They are flushed, and left for you to close.
        trust_code: Resumes with the model and task as they were trained, from the workdir's copy if their
            files have changed. Without it, the files that `config` names are used, and must be unchanged.

    Raises:
        ValueError: For a field that is unknown, out of its range, or changed to no effect.
        RunError: If the run cannot start or go on, as when the workdir has another config or other data.
    """
    if not isinstance(config, ConfigDict):
        raise ValueError(f"config must be a ConfigDict, such as shipped_config('cifar10'), not {config!r}.")
    cpu.tune()
    with _showing_progress():
        return run.train_and_evaluate(
            config, workdir, Trust(workdir=True) if trust_code else OWN_CONFIG, writers
        )


class _Progress(logging.Handler):
    """Prints what the root logger would hide, and leaves the rest to it."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.isEnabledFor(record.levelno):
            logging.root.handle(record)
        elif hosts.is_first():
            print(self.format(record), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _showing_progress() -> Iterator[None]:
    """Unless the program has set up the "train" logger itself."""
    logger = logging.getLogger("train")
    with contextlib.ExitStack() as undo:
        if not (logger.level or logger.handlers) and logger.propagate:
            logger.addHandler(handler := _Progress())
            logger.setLevel(logging.INFO)
            logger.propagate = False
            undo.callback(logger.removeHandler, handler)
            undo.callback(logger.setLevel, logging.NOTSET)
            undo.callback(setattr, logger, "propagate", True)
        yield

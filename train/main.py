"""Trains a model.

  python -m train.main --config=configs/cifar10.py [--workdir=DIR] [--config.FIELD=VALUE ...]

Add :full to a config's name for its accelerator-sized experiment. A used workdir resumes.
"""

import logging
import sys

from absl import app, flags

from input_pipeline import DataError
from train import command_line, cpu
from train.errors import RunError

_WORKDIR = flags.DEFINE_string("workdir", None, "Where the run's files go. Default: a new folder in runs/.")


def main(_: list[str]) -> None:
    command_line.log_plainly()
    cpu.tune()
    from train import run  # Flax and Orbax take seconds to import: a mistyped flag need not wait

    try:
        run.train_and_evaluate(command_line.config(), _WORKDIR.value)
    except (DataError, RunError, ValueError, OSError) as error:
        logging.getLogger("train").debug("Traceback", exc_info=True)
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        print("Interrupted. Run it again with its --workdir to resume.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    flags.adopt_module_key_flags(command_line)
    app.run(main, flags_parser=command_line.parse)

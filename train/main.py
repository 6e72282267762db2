"""Trains a model, or uses one that is trained.

  python -m train.main --config=configs/cifar10.py [--workdir=DIR] [--config.FIELD=VALUE ...]
  python -m train.main --workdir=DIR --mode=eval|sample|export
  python -m train.main --workdir=DIR --mode=predict --inputs=FOLDER [--output=FILE.csv]

Add a variant to a config's name, such as :full for its accelerator-sized experiment. A used workdir resumes.
The command input-pipeline-train is the same, and works beside a train.py of your own.
"""

import logging
import os
import sys
from pathlib import Path
from typing import NoReturn

import jax
from absl import flags
from ml_collections import ConfigDict

from input_pipeline import DataError
from input_pipeline.support import AmbiguityError
from train import cluster, command_line, cpu, hosts
from train import user_code as tracebacks
from train.errors import RunError, is_out_of_memory
from train.hosts import Stopped
from train.user_code import Trust

_WORKDIR = flags.DEFINE_string("workdir", None, "Where the run's files go. Default: a new folder in runs/.")
_MODE = flags.DEFINE_enum(
    "mode", "train", ["train", "eval", "sample", "predict", "export"], "What to do in the workdir."
)
_INPUTS = flags.DEFINE_string("inputs", None, "The folder of photos for --mode=predict.")
_OUTPUT = flags.DEFINE_string("output", None, "The file for predict (.jsonl or .csv) or export to write.")
_NUM_SAMPLES = flags.DEFINE_integer("num_samples", 100, "How many images --mode=sample makes.", 1)
_CLASSES = flags.DEFINE_list(
    "classes", None, "The classes for --mode=sample, as names or numbers. Default: all."
)
_SAMPLE_SEED = flags.DEFINE_integer("sample_seed", 0, "Which images --mode=sample makes.", 0, 2**32 - 1)
_DISTANCE_SAMPLES = flags.DEFINE_integer(
    "distance_samples",
    None,
    "How many samples --mode=eval takes a Fréchet distance of: 1,000, or 0 for none.",
    0,
)
_DISTANCE_FEATURES = flags.DEFINE_string(
    "distance_features", None, "The ViT of --mode=eval's Fréchet distance. Default: facebook/dinov2-small."
)
_COORDINATOR = flags.DEFINE_string(
    "coordinator_address", None, "Process 0's HOST:PORT. Not needed on Cloud TPU or Slurm."
)
_NUM_PROCESSES = flags.DEFINE_integer("num_processes", None, "How many processes join the coordinator.", 1)
_PROCESS_ID = flags.DEFINE_integer("process_id", None, "Which process this is, from 0.", 0)
_READ_BY_MODES = {
    "eval": (_DISTANCE_SAMPLES, _DISTANCE_FEATURES),
    "sample": (_NUM_SAMPLES, _CLASSES, _SAMPLE_SEED),
    "predict": (_INPUTS,),
    "predict or export": (_OUTPUT,),
}


def _check_flags_suit_the_mode() -> None:
    for modes, read in _READ_BY_MODES.items():
        for flag in read:
            if flag.present and _MODE.value not in modes.split():
                raise RunError(
                    f"--{flag.name} has no effect without --mode={modes}. Add that, or leave it out."
                )


def _dispatch(config: ConfigDict, trust: Trust) -> None:
    _check_flags_suit_the_mode()
    cluster.join(_COORDINATOR.value, _NUM_PROCESSES.value, _PROCESS_ID.value)
    if not hosts.is_first():
        command_line.log_errors_only()
    # Flax and Orbax take seconds to import, and a mistyped flag need not wait for them.
    from train import evaluate as sampling
    from train import evaluate as scoring
    from train import predict as predictions
    from train import restore as opening
    from train import run
    from train import trained_run as loading

    if _MODE.value == "train":
        run.run_training(config, _WORKDIR.value, trust)
        return
    if not _WORKDIR.value:
        raise RunError(f"--mode={_MODE.value} needs the --workdir of a trained run.")
    folder = _WORKDIR.value
    if _MODE.value == "eval":
        scoring.evaluate(
            folder, config, trust, features=_DISTANCE_FEATURES.value, count=_DISTANCE_SAMPLES.value
        )
    elif _MODE.value == "predict":
        if not _INPUTS.value:
            raise RunError("--mode=predict needs --inputs=FOLDER.")
        inputs = Path(_INPUTS.value).expanduser().resolve()
        predictions.predict(folder, config, trust, inputs=inputs, output=_OUTPUT.value)
    elif _MODE.value == "export":
        finished = loading.Run(opening.open_run(folder, config, trust, with_data=False))
        finished.export(_OUTPUT.value or f"{folder.rstrip('/')}/export/")
    else:
        sampling.sample(
            folder, config, trust, count=_NUM_SAMPLES.value, seed=_SAMPLE_SEED.value, classes=_CLASSES.value
        )


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if not hosts.all_have_failed():  # JAX would wait for them to exit too, and then abort
        advice = "Another process has died, or cannot go on. Run the same command again to resume."
        print(advice, file=sys.stderr, flush=True)
        os._exit(1)
    sys.exit(1)


def main() -> None:
    config, trust = command_line.parse(sys.argv, __doc__)
    command_line.log_plainly()
    cpu.tune()
    try:
        _dispatch(config, trust)
    except (DataError, RunError, ValueError, OSError, jax.errors.JaxRuntimeError) as error:
        logging.getLogger("train").debug("Traceback", exc_info=True)
        if not is_out_of_memory(error) and (trace := tracebacks.if_the_users(error, config)):
            _fail(trace)
        advice = "\nLower --config.batch_size, or use more devices." if is_out_of_memory(error) else ""
        if isinstance(error, AmbiguityError):
            _fail(f"DataError: {error.written(command_line.as_flags)}")
        _fail(f"{type(error).__name__}: {error}{advice}")
    except Stopped as stopped:
        logging.getLogger("train").warning("%s Run it again with its --workdir to resume.", stopped)
        sys.exit(stopped.exit_code)
    except KeyboardInterrupt:
        print("Interrupted. Run it again with its --workdir to resume.", file=sys.stderr)
        sys.exit(130)


def run_command() -> None:
    """Runs `input-pipeline-train`. Our packages are imported by now, so the user's files cannot hide them."""
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` has it
    main()


if __name__ == "__main__":
    main()

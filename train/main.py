"""Trains a model, or uses one that is trained.

  python -m train.main --config=configs/cifar10.py [--workdir=DIR] [--config.FIELD=VALUE ...]
  python -m train.main --workdir=DIR --mode=eval|sample|export
  python -m train.main --workdir=DIR --mode=predict --inputs=FOLDER [--output=FILE.csv]

Add :full to a config's name for its accelerator-sized experiment. A used workdir resumes.
The command input-pipeline-train is the same, and works beside a train.py of your own.
"""

import logging
import os
import sys
from pathlib import Path
from typing import NoReturn

import jax
from absl import app, flags

from input_pipeline import DataError
from train import command_line, shipped, tracebacks
from train.errors import RunError, is_out_of_memory
from train.machines import cluster, cpu, hosts
from train.machines.stopping import Stopped

_WORKDIR = flags.DEFINE_string("workdir", None, "Where the run's files go. Default: a new folder in runs/.")
_MODE = flags.DEFINE_enum(
    "mode", "train", ["train", "eval", "sample", "predict", "export"], "What to do in the workdir."
)
_INPUTS = flags.DEFINE_string("inputs", None, "The folder of photos for --mode=predict.")
_OUTPUT = flags.DEFINE_string("output", None, "The file for predict (.jsonl or .csv) or export to write.")
_NUM_SAMPLES = flags.DEFINE_integer("num_samples", 100, "How many images --mode=sample makes.", 1)
_CLASSES = flags.DEFINE_list("classes", None, "Their classes, as names or numbers. Default: all, in turn.")
_SAMPLE_SEED = flags.DEFINE_integer("sample_seed", 0, "Which images --mode=sample makes.", 0, 2**32 - 1)
_DISTANCE_SAMPLES = flags.DEFINE_integer(
    "distance_samples",
    None,
    "How many samples --mode=eval takes a Fréchet distance of: 1,000, or 0 for none.",
    0,
)
_DISTANCE_FEATURES = flags.DEFINE_string(
    "distance_features", None, "The name or folder of that distance's ViT. Default: facebook/dinov2-small."
)
_COORDINATOR = flags.DEFINE_string(
    "coordinator_address", None, "Process 0's HOST:PORT. Not needed on Cloud TPU or Slurm."
)
_NUM_PROCESSES = flags.DEFINE_integer("num_processes", None, "How many processes join the coordinator.", 1)
_PROCESS_ID = flags.DEFINE_integer("process_id", None, "Which of them this is, from 0.", 0)
_READ_BY_MODES = {
    "eval": (_DISTANCE_SAMPLES, _DISTANCE_FEATURES),
    "sample": (_NUM_SAMPLES, _CLASSES, _SAMPLE_SEED),
    "predict": (_INPUTS,),
    "predict or export": (_OUTPUT,),
}


def _warn_of_other_modes_flags() -> None:
    for modes, read in _READ_BY_MODES.items():
        for flag in read:
            if flag.present and _MODE.value not in modes.split():
                logging.getLogger("train").warning(
                    "Warning: --%s has no effect, because it is for --mode=%s.", flag.name, modes
                )


def _dispatch() -> None:
    cluster.join(_COORDINATOR.value, _NUM_PROCESSES.value, _PROCESS_ID.value)
    if not hosts.is_first():
        command_line.log_errors_only()
    _warn_of_other_modes_flags()
    # Flax and Orbax take seconds to import, and a mistyped flag need not wait for them.
    from train import run
    from train.finished import loading, opening, predictions, sampling, scoring
    from train.settings import resuming

    config, flagged = command_line.config(), command_line.flagged_fields()
    if command_line.builds_on_our_editions():
        saved = run.begun(_WORKDIR.value)
        if resuming.as_started(config, saved, flagged).edition == 1:
            config = command_line.config_in_first_edition()
    if _MODE.value == "train":
        run.train_and_evaluate(config, _WORKDIR.value, flagged=flagged)
        return
    if not _WORKDIR.value:
        raise RunError(f"--mode={_MODE.value} needs the --workdir of a trained run.")
    folder = _WORKDIR.value
    if _MODE.value == "eval":
        scoring.evaluate(folder, config, features=_DISTANCE_FEATURES.value, count=_DISTANCE_SAMPLES.value)
    elif _MODE.value == "predict":
        if not _INPUTS.value:
            raise RunError("--mode=predict needs --inputs=FOLDER.")
        inputs = Path(_INPUTS.value).expanduser().resolve()
        predictions.predict(folder, config, inputs=inputs, output=_OUTPUT.value)
    elif _MODE.value == "export":
        finished = loading.Run(opening.open_run(folder, config, with_data=False))
        finished.export(_OUTPUT.value or f"{folder.rstrip('/')}/export/")
    else:
        sampling.sample(
            folder, config, count=_NUM_SAMPLES.value, seed=_SAMPLE_SEED.value, classes=_CLASSES.value
        )


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if not hosts.all_have_failed():  # JAX would wait for them to exit too, and then abort
        advice = "Another process has died, or cannot go on. Run the same command again to resume."
        print(advice, file=sys.stderr, flush=True)
        os._exit(1)
    sys.exit(1)


def main(_: list[str]) -> None:
    command_line.log_plainly()
    cpu.tune()
    try:
        _dispatch()
    except (DataError, RunError, ValueError, OSError, jax.errors.JaxRuntimeError) as error:
        logging.getLogger("train").debug("Traceback", exc_info=True)
        if not is_out_of_memory(error) and (trace := tracebacks.if_the_users(error, command_line.config())):
            _fail(trace)
        advice = "\nLower --config.batch_size, or use more devices." if is_out_of_memory(error) else ""
        _fail(f"{type(error).__name__}: {error}{advice}")
    except Stopped as stopped:
        logging.getLogger("train").warning("%s Run it again with its --workdir to resume.", stopped)
        sys.exit(stopped.exit_code)
    except KeyboardInterrupt:
        print("Interrupted. Run it again with its --workdir to resume.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    shipped.make_way_for_users_folders()
    flags.adopt_module_key_flags(command_line)
    app.run(main, flags_parser=command_line.parse)

"""Trains a model, or evaluates, samples from, predicts with or exports a trained one.

```sh
python -m train.main --config=configs/cifar10.py [--workdir=DIR] [--config.FIELD=VALUE ...]
python -m train.main --workdir=DIR --mode=eval|sample|export
python -m train.main --workdir=DIR --mode=predict --inputs=FOLDER [--output=FILE.csv]
```

`--config` names a config file, optionally followed by a variant. For example, `configs/cifar10.py:full` is
the variant that is sized for an accelerator. If the current folder has no file `configs/NAME.py`, that path
means the shipped config of that name. Without `--config`, the config is read from the workdir. A workdir that
already holds a run is resumed.

`--config.FIELD=VALUE` sets one field. Put a tuple in quotes, as in `--config.pixel_range='(0,4095)'`. With
`--config`, `--help` lists that config's fields and their values. A flag that the chosen mode does not use is
rejected.

The installed command `input-pipeline-train` takes the same flags. Use it in a folder where your own
`train.py` hides this package. In a checkout that is not installed, use `python run.py train.main`.
"""

import logging
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import jax
from absl import flags
from ml_collections import ConfigDict

from input_pipeline import DataError
from input_pipeline.support import AmbiguityError
from train import cluster, command_line, cpu, hosts
from train.errors import RunError, is_out_of_memory
from train.user_code import Trust, user_traceback

_MEMORY_ADVICE = "Lower --config.batch_size, raise --config.accumulation_steps, or use more devices."
_INTERRUPTED = "Interrupted. Run it again with its --workdir to resume."

_WORKDIR = flags.DEFINE_string(
    "workdir",
    None,
    "The folder or `gs://` address for the run's files. Training defaults to a new folder under `runs/`. The "
    "other modes require this flag.",
)
_MODE = flags.DEFINE_enum(
    "mode",
    "train",
    ["train", "eval", "sample", "predict", "export"],
    "What to do: train or resume, score the held-out splits again, draw samples, predict for new images, or "
    "export the model.",
)
_INPUTS = flags.DEFINE_string(
    "inputs",
    None,
    "The image file or folder of images for `--mode=predict`. A detector also takes a COCO annotation file.",
)
_OUTPUT = flags.DEFINE_string(
    "output",
    None,
    "The file to write, relative to the current folder. For `--mode=predict`, it is a `.jsonl` or `.csv` "
    "file, or `.json` for a detector. For `--mode=export`, it is a `.jax` file or a folder. The defaults are "
    "`predictions.jsonl`, `predictions.json` and `export/model.jax` in the workdir.",
)
_NUM_SAMPLES = flags.DEFINE_integer(
    "num_samples", 100, "The number of images that `--mode=sample` draws.", lower_bound=1
)
_CLASSES = flags.DEFINE_list(
    "classes",
    None,
    "The classes that `--mode=sample` cycles through, as names or numbers separated by commas. The default "
    "is all classes. Put a name that has a comma in double quotes: `--classes='\"ship, big\"'`.",
)
_CAPTION = flags.DEFINE_multi_string(
    "caption",
    None,
    "A caption for `--mode=sample`. With several, the samples cycle through them. The default is ten "
    "captions from the run's data.",
)
_SAMPLE_SEED = flags.DEFINE_integer(
    "sample_seed", 0, "The random seed for `--mode=sample`.", lower_bound=0, upper_bound=2**32 - 1
)
_DISTANCE_SAMPLES = flags.DEFINE_integer(
    "distance_samples",
    None,
    "The number of samples for the Fréchet distance that `--mode=eval` computes for a generative run. The "
    "default is 1,000, and at most half of the split is used. 0 skips the distance.",
    lower_bound=0,
)
_DISTANCE_FEATURES = flags.DEFINE_string(
    "distance_features",
    None,
    "The ViT whose features the Fréchet distance uses: a name on the Hugging Face hub, or a folder. The "
    "default is `facebook/dinov2-small`.",
)
_COORDINATOR = flags.DEFINE_string("coordinator_address", None, cluster.FLAG_HELP["coordinator_address"])
_NUM_PROCESSES = flags.DEFINE_integer(
    "num_processes", None, cluster.FLAG_HELP["num_processes"], lower_bound=1
)
_PROCESS_ID = flags.DEFINE_integer("process_id", None, cluster.FLAG_HELP["process_id"], lower_bound=0)
# The flags that only some modes read.
_FLAGS_BY_MODES = {
    ("eval",): (_DISTANCE_SAMPLES, _DISTANCE_FEATURES),
    ("sample",): (_NUM_SAMPLES, _CLASSES, _CAPTION, _SAMPLE_SEED),
    ("predict",): (_INPUTS,),
    ("predict", "export"): (_OUTPUT,),
}


def main() -> None:
    config, trust = command_line.parse(sys.argv, __doc__)
    command_line.set_up_logging()
    cpu.tune()
    hosts.StopRequests.on_second_ctrl_c = _exit_at_once
    try:
        _run_mode(config, trust)
    except (DataError, RunError, ValueError, OSError, jax.errors.JaxRuntimeError) as error:
        logging.getLogger("train").debug("Traceback", exc_info=True)
        _fail(_error_message(error, config))
    except hosts.Stopped as stopped:
        logging.getLogger("train").warning("%s Run it again with its --workdir to resume.", stopped)
        sys.exit(stopped.exit_code)
    except KeyboardInterrupt:
        print(_INTERRUPTED, file=sys.stderr)
        sys.exit(hosts.CTRL_C_EXIT_CODE)


def _exit_at_once() -> NoReturn:
    """Ends the process from a signal handler. A normal exit would wait for a save, however long it takes."""
    try:
        print(_INTERRUPTED, file=sys.stderr, flush=True)
    finally:  # Printing fails if the signal has interrupted another print.
        os._exit(hosts.CTRL_C_EXIT_CODE)


def run_command() -> None:
    """Runs `input-pipeline-train`. Our packages are already imported, so no file of the user's hides them."""
    sys.path.insert(0, str(Path.cwd()))  # `python -m` does the same.
    main()


def _run_mode(config: ConfigDict, trust: Trust) -> None:
    mode, folder = _MODE.value, _WORKDIR.value
    _check_flags_suit(mode)
    cluster.join(_COORDINATOR.value, _NUM_PROCESSES.value, _PROCESS_ID.value)
    if not hosts.is_first():
        command_line.log_errors_only()
    # Flax and Orbax take seconds to import, and a mistyped flag need not wait for them.
    from train import evaluate, predict, restore, run, trained_run

    if mode == "train":
        run.run_training(config, folder, trust)
    elif not folder:
        raise RunError(f"--mode={mode} needs the --workdir of a trained run.")
    elif mode == "eval":
        evaluate.evaluate(
            folder, config, trust, features=_DISTANCE_FEATURES.value, count=_DISTANCE_SAMPLES.value
        )
    elif mode == "predict":
        if not _INPUTS.value:
            raise RunError("--mode=predict needs --inputs=FOLDER.")
        inputs = Path(_INPUTS.value).expanduser().resolve()
        predict.predict(folder, config, trust, inputs=inputs, output=_OUTPUT.value)
    elif mode == "export":
        trained = trained_run.Run(restore.open_run(folder, config, trust, with_data=False))
        trained.export(_OUTPUT.value or f"{folder.rstrip('/')}/export/")
    else:
        conditions: dict[str, Any] = {"classes": _CLASSES.value, "captions": _CAPTION.value}
        evaluate.sample(
            folder, config, trust, count=_NUM_SAMPLES.value, seed=_SAMPLE_SEED.value, **conditions
        )


def _check_flags_suit(mode: str) -> None:
    for modes, mode_flags in _FLAGS_BY_MODES.items():
        for flag in mode_flags:
            if flag.present and mode not in modes:
                raise RunError(
                    f"--{flag.name} has no effect without --mode={' or '.join(modes)}. Add that, or leave "
                    "it out."
                )


def _error_message(error: Exception, config: ConfigDict) -> str:
    """Returns a traceback for an error in the user's code, and otherwise just the message."""
    if is_out_of_memory(error):
        return f"{type(error).__name__}: {error}\n{_MEMORY_ADVICE}"
    if traceback := user_traceback(error, config):
        return traceback
    if isinstance(error, AmbiguityError):
        return f"DataError: {error.written(command_line.as_flags)}"
    return f"{type(error).__name__}: {error}"


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if not hosts.all_have_failed():  # On a normal exit, JAX would wait for the others and then abort.
        advice = "Another process has died, or cannot go on. Run the same command again to resume."
        print(advice, file=sys.stderr, flush=True)
        os._exit(1)
    sys.exit(1)


if __name__ == "__main__":
    main()

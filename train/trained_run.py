"""A finished run, for a script or a notebook."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from train import evaluate as sampling
from train import export as exporting
from train import predict as masks
from train.export import Predictor
from train.restore import Finished, open_run
from train.user_code import Trust


def load(workdir: str | Path, *, trust_code: bool = False) -> "Run":
    """Loads a trained run. It needs no training data.

    Args:
        workdir: The run's folder or gs:// address.
        trust_code: Allows the run's own model, task or transforms to be imported, which runs their code.
            A run whose config has no import path does not need it.

    Raises:
        RunError: If there is no trained run there, or it has code that is not trusted or not as trained.
    """
    with jax.core.eval_context():  # A model's constructor may call this, while it is traced.
        return Run(open_run(workdir, trust=Trust(workdir=trust_code), with_data=False))


class Run:
    """What `load` gives.

    Attributes:
        model: The NNX module, set to evaluate, with the weights that the run's results are of.
        class_names: One for each column of `predict`, or None where those have no names.
        config: The run's.
        step: The step that the weights are from.
    """

    def __init__(self, finished: Finished) -> None:
        self._task, self.model, self.step = finished.task, finished.model, int(finished.state.step)
        self.config, self.class_names = finished.task.config, finished.task.class_names

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._task, self.model)

    def predict(self, paths_or_arrays: Any, *, skip_bad_files: bool = False) -> Any:
        """(N, classes) probabilities or (N, targets) values, with a row for each image in the order given.

        It takes a list of paths, arrays or Pillow images, of any sizes; one of those; a stack of shape
        (N, H, W, C); or a folder, whose photos it sorts by path. Pixels are as the training data held
        them, which is usually uint8. With `skip_bad_files`, a file that cannot be read gets a row of NaN.
        A segmenter gives a list: each image's (H, W) class numbers, or None where it was skipped.
        """
        predictor = self._predictor
        inputs = predictor.frame.listed(paths_or_arrays)
        if inputs and self._task.answers == "label_map":
            return masks.of_inputs(predictor, inputs, skip_bad_files=skip_bad_files)
        dtype = np.promote_types(predictor.outline.dtype, "f4") if skip_bad_files else predictor.outline.dtype
        found = np.full((len(inputs), *predictor.outline.shape[1:]), np.nan if skip_bad_files else 0, dtype)
        if inputs:
            rows = predictor.rows_for(len(inputs))
            framed = predictor.frame.of_inputs(inputs, rows, skip_bad_files=skip_bad_files)
            for places, answers in predictor.answers(framed, rows):
                found[places] = answers
        return found

    def sample(self, count: int, *, classes: sampling.Classes = None, seed: int = 0) -> dict[str, np.ndarray]:
        """A generative run's new images: uint8 "image", and "label" where its model takes a class.

        `classes` are names or numbers, which take turns. The default is all of them.
        """
        return sampling.as_arrays(sampling.chosen(self._task, self.model, count, seed, classes))

    def export(self, path: str | Path) -> Path:
        """Writes `predict` as one `jax.export` file, NAME.jax, for any batch size on CPU, CUDA and TPU.

        Beside it go NAME.safetensors and NAME.classes.json. For a folder, NAME is "model".
        """
        return exporting.export(self._task, self._predictor, path)

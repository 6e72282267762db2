"""Loads a trained run in a script or a notebook, to predict, sample or export with it."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from input_pipeline.support import AnyPath
from train.evaluate import Captions, Classes, draw_samples
from train.export import Predictor, export
from train.predict import detect_all, segment_all
from train.restore import RestoredRun, open_run
from train.user_code import Trust


def load(workdir: str | Path, *, trust_code: bool = False) -> "Run":
    """Loads a trained run. It needs no training data.

    Args:
        workdir: The run's folder or gs:// address.
        trust_code: Allows the run's own model, task, optimizer or transforms to be imported, which runs
            their code. A run with none of those does not need it.

    Raises:
        RunError: If there is no trained run there, or it has code that is not trusted or not as trained.
    """
    with jax.core.eval_context():  # A model's constructor may call this, while it is traced.
        run = Run(open_run(workdir, trust=Trust(workdir=trust_code), with_data=False))
    if not trust_code:  # Training from this config would import them, as if the caller had named them.
        run.config.callbacks = ()
    return run


class Run:
    """A trained run, as `load` returns it.

    Attributes:
        model: The NNX module in evaluation mode, with the weights that gave the run's results.
        class_names: A name for each column of `predict`, or None if the columns have no names.
        config: The config that the run was trained with. It has no `callbacks` unless the run is trusted.
        step: The step that the weights are from.
    """

    def __init__(self, restored: RestoredRun) -> None:
        self._task = restored.task
        self.model = restored.model
        self.class_names = restored.task.class_names
        self.config = restored.task.config
        self.step = int(restored.state.step)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._task, self.model)

    def predict(self, paths_or_arrays: Any, *, skip_bad_files: bool = False) -> Any:
        """Returns the model's prediction for each image, in the order given.

        Args:
            paths_or_arrays: A list of paths, arrays or Pillow images, of any sizes; one of those; a stack of
                shape (N, H, W, C); or a folder, whose photos are sorted by path. Pixels must be as the
                training data held them, which is usually uint8.
            skip_bad_files: Whether a file that cannot be read gets a row of NaN instead of raising an error.

        Returns:
            Probabilities of shape (N, classes), or values of shape (N, targets). A segmenter returns a list
            of each image's (H, W) class numbers, and a detector a list of dicts with "boxes" in the image's
            own pixels, "box_labels" and "scores". Both have None for a file that was skipped.

        Raises:
            ValueError: If the images have another dtype or other channels than the model takes.
            RunError: If the run's task makes no predictions.
        """
        predictor = self._predictor
        inputs = predictor.preprocessor.as_list(paths_or_arrays)
        if inputs and self._task.answers == "label_map":
            return segment_all(predictor, inputs, skip_bad_files=skip_bad_files)
        if self._task.answers == "boxes":
            return detect_all(predictor, inputs, skip_bad_files=skip_bad_files)
        spec = predictor.output_spec
        dtype = np.promote_types(spec.dtype, np.float32) if skip_bad_files else spec.dtype
        result = np.full((len(inputs), *spec.shape[1:]), np.nan if skip_bad_files else 0, dtype)
        if inputs:
            batch_size = predictor.batch_size_for(len(inputs))
            batches = predictor.preprocessor.batches(inputs, batch_size, skip_bad_files=skip_bad_files)
            for indices, predictions in predictor.predict_batches(batches, batch_size):
                result[indices] = predictions
        return result

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns a SigLIP run's unit vector for each text. `predict` gives those of images.

        Args:
            texts: A list of strings.

        Raises:
            RunError: If the run's model has no text tower.
        """
        return self._task.embed_texts(self.model, texts)

    def sample(
        self, count: int, *, classes: Classes = None, captions: Captions = None, seed: int = 0
    ) -> dict[str, np.ndarray]:
        """Draws new images from a generative run.

        Args:
            count: How many images to draw.
            classes: The names or numbers of the classes to cycle through. The default is all of them.
            captions: The captions to cycle through, if the model takes one. The default is ten from its data.
            seed: Determines which images are drawn.

        Returns:
            The uint8 images under "image", and their "label" or "caption" if the model takes one.

        Raises:
            ValueError: If a class is unknown.
            RunError: If the run makes no samples, or is given classes or captions that its model ignores.
        """
        return draw_samples(self._task, self.model, count, seed, classes, captions)

    def export(self, path: str | Path) -> AnyPath:
        """Writes `predict` as one `jax.export` file, for any batch size on CPU, CUDA and TPU.

        Args:
            path: The file NAME.jax, or a folder, in which NAME is "model". NAME.safetensors and
                NAME.classes.json are written beside it.

        Returns:
            The path of NAME.jax.

        Raises:
            ValueError: If the evaluation chain calls Python, or other weights would be overwritten.
        """
        return export(self._task, self._predictor, path)

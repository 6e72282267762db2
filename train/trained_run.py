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
    """Loads a trained run, to predict, sample or export with it.

    Only the workdir is needed, and it may have been moved. The training data is not read.

    Args:
        workdir: The run's folder or `gs://` address.
        trust_code: Whether to import the run's own model, task, optimizer, tokenizer or transforms, which
            runs their code. Pass `True` only for a workdir that you trust. A run that uses only built-in
            code does not need it.

    Returns:
        The `Run`.

    Raises:
        RunError: If the workdir has no run with a checkpoint, or the run has code that is not trusted or
            cannot be found as it was trained.

    Example:
        run = train.load("runs/pets")
        probabilities = run.predict("photos")
        print([run.class_names[best] for best in probabilities.argmax(axis=1)])
    """
    with jax.core.eval_context():  # A model's constructor may call this, while it is traced.
        run = Run(open_run(workdir, trust=Trust(workdir=trust_code), with_data=False))
    if not trust_code:  # Training from this config would import them, as if the caller had named them.
        run.config.callbacks = ()
    return run


class Run:
    """A trained run. Use `load` to get one.

    Attributes:
        model: The NNX module, in evaluation mode. It has the weights that gave the run's results: the
            averaged ones with `ema_decay`, and the best ones with `keep_best`. For a SimCLR run,
            `model.features(images)` gives the representation of images whose pixels range from -1 to 1.
        class_names: The name of each column of `predict`'s result, or `None` if the columns have no names.
        config: The config that the run was trained with. Its `callbacks` are removed unless the run was
            loaded with `trust_code=True`.
        step: The training step that the weights are from.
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

        If the run was trained on encoded images, the inputs are resized and cropped as in evaluation. If it
        was trained on arrays, they are resized to the shape of those arrays, whatever their aspect ratio.
        Gray and colour images are converted to the model's channels. Files and Pillow images are rotated by
        their EXIF orientation.

        Files give exactly the same predictions as evaluation. Their decoded pixels can give slightly
        different ones, because only files are shrunk by `photos.store_size` and during decoding. Files are
        copied into the cache for the duration of the call.

        An array that already has the model's input shape is used as it is, with no resize or crop. To have
        an image of exactly that size resized and cropped, pass it as a file or a Pillow image. A segmenter
        is the exception. It scales every image as evaluation did, and shrinks it further only if it would be
        larger than any that the run was evaluated on.

        Args:
            paths_or_arrays: A path, an array or a Pillow image; a list of those, of any sizes; an array of
                shape `(N, H, W, C)`; or a folder. A folder is searched at any depth and sorted by path. It
                can hold encoded images or `.npy` images, but not both. Pixels must have the dtype and range
                of the training data, which is usually uint8.
            skip_bad_files: Whether a file that cannot be read gets a row of NaN instead of raising an error.
                For a segmenter or a detector, it gets `None`.

        Returns:
            For a classifier, probabilities of shape `(N, classes)`. For a regressor, values of shape
            `(N, targets)`. For SigLIP, a unit vector for each image. For a segmenter, a list of `(H, W)`
            arrays of class numbers, each at the size of its image. For a detector, a list of dicts with
            `"boxes"` in the image's own pixels, `"box_labels"` and `"scores"`, with the best box first.

        Raises:
            ValueError: If the model does not take the images' dtype or number of channels.
            DataError: If a file cannot be read and `skip_bad_files` is false.
            RunError: If the run's task makes no predictions, as SimCLR and the generative tasks do not.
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
        """Returns a SigLIP run's embedding of each text.

        `predict` returns the embeddings of images. The dot product of the two measures how well they match.

        Args:
            texts: A list of strings.

        Returns:
            An array with a unit vector for each text.

        Raises:
            RunError: If the run's model has no text tower.
        """
        return self._task.embed_texts(self.model, texts)

    def sample(
        self, count: int, *, classes: Classes = None, captions: Captions = None, seed: int = 0
    ) -> dict[str, np.ndarray]:
        """Draws new images from a VAE or a diffusion model.

        Args:
            count: The number of images.
            classes: The names or numbers of the classes to cycle through. The default is all classes.
            captions: The captions to cycle through, if the model takes captions. The default is ten captions
                from the run's last held-out split, which are saved in the workdir.
            seed: The random seed.

        Returns:
            A dict with the uint8 images under `"image"`. For a conditional model, it also has their
            `"label"` or `"caption"`.

        Raises:
            ValueError: If `count` is not positive, or a class is unknown.
            RunError: If the run is not generative, or its model does not take the classes or captions given.
        """
        return draw_samples(self._task, self.model, count, seed, classes, captions)

    def export(self, path: str | Path) -> AnyPath:
        """Writes the prediction function as a `jax.export` file, for any batch size on CPU, CUDA and TPU.

        Args:
            path: The file `NAME.jax`. If it is an existing folder or ends with `/`, the file is `model.jax`
                in that folder. `NAME.safetensors` and `NAME.classes.json` are written beside it.

        Returns:
            The path of `NAME.jax`.

        Raises:
            ValueError: If the evaluation transform calls Python, or if the export would overwrite weights
                that are not from an earlier export.
            RunError: If the run's task makes no predictions.
        """
        return export(self._task, self._predictor, path)

"""Brings a user's files and arrays to the one shape and dtype that a trained model takes."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

import input_pipeline as ip
from input_pipeline import support
from train import hosts

IndexedBatch = tuple[np.ndarray, np.ndarray]  # Some examples' indices among the inputs, and their values.


def are_paths(inputs: Sequence[Any]) -> bool:
    return all(isinstance(each, str | os.PathLike) for each in inputs)


class Preprocessor(NamedTuple):
    """Makes the batches of images that the rest of the evaluation chain takes.

    Attributes:
        shape: The (H, W, C) of one such image.
        dtype: Its dtype.
        pixel_range: The values of black and white, if the run's data was given any.
        framing: The steps that resize and crop an image as it is decoded. If there are none, the image is
            resized to `shape`, whatever its aspect ratio.
        store_size: The size that the run's encoded images were shrunk to when they were stored, if any.
    """

    shape: tuple[int, int, int]
    dtype: np.dtype
    pixel_range: tuple[float, float] | None
    framing: ip.Transform
    store_size: int | None

    @property
    def resizing(self) -> ip.Transform:
        """The steps that bring an image to `shape`."""
        return self.framing if self.framing.steps else ip.resize(self.shape[:2], antialias=True)

    def as_list(self, inputs: Any) -> Sequence[Any]:
        """Returns a list of paths or images, given one image, a file, a folder, a stack or an iterable."""
        if isinstance(inputs, str | os.PathLike):
            return self.find_files(Path(inputs).expanduser())
        if isinstance(inputs, Image.Image):
            return [inputs]
        if not hasattr(inputs, "ndim"):
            return list(inputs)
        array = np.asarray(inputs)
        if array.dtype.kind in "UO":
            return array.ravel().tolist()
        is_gray_stack = array.shape[1:] == self.shape[:2] and array.shape != self.shape
        is_one_image = array.ndim == 3 and array.shape[2] in (1, 3, 4, self.shape[2]) and not is_gray_stack
        if array.ndim == 3 and not is_one_image and len(array) == self.shape[2] > 1:
            raise ValueError(
                f"An array of shape {array.shape} may be one image with its channels first, or gray images. "
                "Put the channels last, or give a list."
            )
        return [array] if is_one_image or array.ndim < 3 else list(array)

    def find_files(self, path: Path) -> list[str]:
        """Returns the file, or the encoded or .npy images at any depth in the folder, sorted."""
        if not path.exists():
            raise ValueError(f"There is no file or folder {path}. Name an image, or a folder of them.")
        if not path.is_dir():
            return [str(path)]
        photos, arrays = support.photos_under(path), support.photos_under(path, arrays=True)
        if photos and (image := next(filter(self._holds_one_image, arrays), None)):
            raise ValueError(
                f"{path} holds both photos and .npy images, such as {image}. Give a folder of one kind."
            )
        if not (photos or arrays):
            raise ValueError(f"There are no photos or .npy images in {path}. Name one, or a folder of them.")
        return photos or arrays

    @contextlib.contextmanager
    def open_files(self, paths: Sequence[str], *, skip_bad_files: bool = False) -> Iterator[ip.Source]:
        """Stores files as the run's were. The store is deleted after the block, to keep the cache small."""
        options: Any = {"pixel_range": self.pixel_range, "store_size": self.store_size}
        source = ip.from_files(paths, skip_bad_files=skip_bad_files, **options)
        try:
            yield source
            hosts.gather()  # Wait for the other processes, which may share the cache.
        finally:
            support.remove_from_cache(source)

    def batches(
        self, inputs: Sequence[Any], batch_size: int, *, skip_bad_files: bool
    ) -> Iterator[IndexedBatch]:
        """Yields paths or images as batches of at most `batch_size`. An array of the right shape is kept."""
        if are_paths(inputs):
            with self.open_files(inputs, skip_bad_files=skip_bad_files) as source:
                kept = np.setdiff1d(range(len(inputs)), list(source.info.skipped))
                yield from ((kept[ids], batch) for ids, batch in self.source_batches(source, batch_size))
            return
        images = list(map(self.check_image, inputs))
        has_shape = np.array([getattr(image, "shape", None) == self.shape for image in images])
        is_ready = has_shape & (not self._has_user_function)
        ready, others = np.flatnonzero(is_ready), np.flatnonzero(~is_ready)
        for start in range(0, len(ready), batch_size):
            indices = ready[start : start + batch_size]
            yield indices, np.stack([images[index] for index in indices])
        if len(others):
            source = self._source_of([images[index] for index in others])
            yield from ((others[ids], batch) for ids, batch in self.source_batches(source, batch_size))

    def open(
        self, inputs: Sequence[Any], *, skip_bad_files: bool
    ) -> contextlib.AbstractContextManager[ip.Source]:
        """Returns a context that gives a source of paths or of images."""
        if are_paths(inputs):
            return self.open_files(inputs, skip_bad_files=skip_bad_files)
        return contextlib.nullcontext(self._source_of(list(map(self.check_image, inputs))))

    def _source_of(self, images: Sequence[Any]) -> ip.Source:
        are_photos = self._input_channels in (1, 3) and self._input_dtype == np.uint8
        return ip.as_source(
            [{"image": x} for x in images], mixed_sizes=are_photos, pixel_range=self.pixel_range
        )

    def source_batches(self, source: ip.Source, batch_size: int) -> Iterator[IndexedBatch]:
        """Yields a source's ids and images in batches of at most `batch_size`, without padding rows."""
        (_, _, channels), dtype = source.info.fields["image"]
        self._check_dtype(dtype)
        if channels != self._input_channels and {channels, self._input_channels} != {1, 3}:
            raise ValueError(f"The model takes images of {self._input_channels} channels, not {channels}.")
        transform = ip.chain(self.resizing, ip.grayscale()) if self.shape[2] == 1 else self.resizing
        batches = ip.eval_batches(source, batch_size, transform=transform, sharding=hosts.by_rows())
        for batch in map(hosts.to_host, batches):
            ids, images = batch["id"][batch["mask"]], batch["image"][batch["mask"]]
            if images.dtype.kind == "f" and self.dtype.kind != "f":
                images = images.round()
            yield ids, np.broadcast_to(images.astype(self.dtype), (len(images), *self.shape))

    def check_image(self, image: Any) -> Any:
        """Returns a Pillow image turned upright by its EXIF tag, or a valid array with a channel axis."""
        if isinstance(image, Image.Image):
            return ImageOps.exif_transpose(image)
        pixels = np.asarray(image)
        if pixels.ndim not in (2, 3):
            found = repr(image) if pixels.ndim == 0 else f"an array of shape {pixels.shape}"
            raise ValueError(f"Give either paths, or images of shape (H, W, C) or (H, W); not {found}.")
        self._check_dtype(pixels.dtype)
        return pixels if pixels.ndim == 3 else pixels[..., None]

    @property
    def _has_user_function(self) -> bool:
        """Whether a function of the user's takes whole 8-bit RGB images. Every image must go through it."""
        return any(isinstance(step, ip.map_numpy) for step in self.framing.steps)

    @property
    def _input_channels(self) -> int:
        return 3 if self._has_user_function else self.shape[2]

    @property
    def _input_dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self._has_user_function else self.dtype

    def _check_dtype(self, dtype: np.dtype) -> None:
        if dtype != self._input_dtype:
            raise ValueError(
                f"The model was trained on {self._input_dtype} pixels, but these are {dtype}. Give them as "
                "its data held them: they are normalized for you."
            )

    def _holds_one_image(self, file: str) -> bool:
        try:
            return np.atleast_3d(np.load(file, mmap_mode="r")).shape == self.shape
        except (OSError, ValueError, EOFError):
            return False

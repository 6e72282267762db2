"""Bringing a user's files and arrays to the one shape that a finished model takes."""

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
from train import hosts as mesh

Numbered = tuple[np.ndarray, np.ndarray]  # some images' places among the inputs, and the images


class Frame(NamedTuple):
    """The images that reach the rest of the evaluation chain.

    Attributes:
        steps: Those that frame a photo as it is decoded. Without any, it is squashed to the shape.
    """

    shape: tuple[int, int, int]
    dtype: np.dtype
    pixel_range: tuple[float, float] | None
    steps: ip.Transform
    store_size: int | None

    @property
    def _only_frames(self) -> bool:
        """Otherwise a function of the user's takes whole photos, and every image must go through it."""
        return not any(isinstance(step, ip.map_numpy) for step in self.steps.steps)

    @property
    def _taken(self) -> tuple[int, np.dtype]:
        """The channels and dtype that `steps` start from."""
        return (self.shape[2], self.dtype) if self._only_frames else (3, np.dtype(np.uint8))

    @contextlib.contextmanager
    def files(self, paths: Sequence[str], *, skip_bad_files: bool = False) -> Iterator[ip.Source]:
        """They are stored as the run's were, but only for a while, or each call would add to the cache."""
        options: Any = {"pixel_range": self.pixel_range, "store_size": self.store_size}
        source = ip.from_files(paths, skip_bad_files=skip_bad_files, **options)
        try:
            yield source
            hosts.gather()  # they may share the cache
        finally:
            support.remove_from_cache(source)

    def of_inputs(self, inputs: Sequence[Any], rows: int, *, skip_bad_files: bool) -> Iterator[Numbered]:
        """At most `rows` at a time. An array that has the shape already is taken as it is."""
        if all(isinstance(each, str | os.PathLike) for each in inputs):
            with self.files(inputs, skip_bad_files=skip_bad_files) as source:
                kept = np.setdiff1d(range(len(inputs)), list(source.info.skipped))
                yield from ((kept[places], framed) for places, framed in self.of_source(source, rows))
            return
        images = list(map(self.upright, inputs))
        fits = np.array([getattr(each, "shape", None) == self.shape for each in images]) & self._only_frames
        fitting, others = np.flatnonzero(fits), np.flatnonzero(~fits)
        for places in np.split(fitting, range(rows, len(fitting), rows)) if len(fitting) else ():
            yield places, np.stack([images[place] for place in places])
        if len(others):
            are_photos = self._taken in ((1, np.uint8), (3, np.uint8))
            examples = [{"image": images[place]} for place in others]
            source = ip.as_source(examples, mixed_sizes=are_photos, pixel_range=self.pixel_range)
            yield from ((others[places], framed) for places, framed in self.of_source(source, rows))

    def of_source(self, source: ip.Source, rows: int) -> Iterator[Numbered]:
        (_, _, channels), dtype = source.info.fields["image"]
        self._require_dtype(dtype)
        if channels != (wanted := self._taken[0]) and {channels, wanted} != {1, 3}:
            raise ValueError(f"The model takes images of {wanted} channels, not {channels}.")
        sized = self.steps if self.steps.steps else ip.resize(self.shape[:2], antialias=True)
        transform = ip.chain(sized, ip.grayscale()) if self.shape[2] == 1 else sized
        for batch in map(
            mesh.to_host, ip.eval_batches(source, rows, transform=transform, sharding=mesh.by_rows())
        ):
            images = batch["image"][batch["mask"]]
            if images.dtype.kind == "f" and self.dtype.kind != "f":
                images = images.round()
            yield (
                batch["id"][batch["mask"]],
                np.broadcast_to(images.astype(self.dtype), (len(images), *self.shape)),
            )

    def upright(self, image: Any) -> Any:
        """A Pillow image, turned by its EXIF tag; or a checked array with channels."""
        if isinstance(image, Image.Image):
            return ImageOps.exif_transpose(image)
        if (pixels := np.asarray(image)).ndim not in (2, 3):
            found = repr(image) if pixels.ndim == 0 else f"an array of shape {pixels.shape}"
            raise ValueError(f"Give either paths, or images of shape (H, W, C) or (H, W); not {found}.")
        self._require_dtype(pixels.dtype)
        return pixels if pixels.ndim == 3 else pixels[..., None]

    def _require_dtype(self, dtype: np.dtype) -> None:
        if dtype != (wanted := self._taken[1]):
            raise ValueError(
                f"The model was trained on {wanted} pixels, but these are {dtype}. Give them as its "
                "data held them: they are normalized for you."
            )

    def listed(self, inputs: Any) -> Sequence[Any]:
        """One image, a file or a folder of them, as a list. A stack or a list stays one."""
        if isinstance(inputs, str | os.PathLike):
            return self.files_at(Path(inputs).expanduser())
        if isinstance(inputs, Image.Image):
            return [inputs]
        if not hasattr(inputs, "ndim"):
            return list(inputs)
        if (array := np.asarray(inputs)).dtype.kind in "UO":
            return array.ravel().tolist()
        is_gray_stack = array.shape[1:] == self.shape[:2] and array.shape != self.shape
        is_one = array.ndim == 3 and array.shape[2] in (1, 3, 4, self.shape[2]) and not is_gray_stack
        if array.ndim == 3 and not is_one and len(array) == self.shape[2] > 1:
            raise ValueError(
                f"An array of shape {array.shape} may be one image with its channels first, or gray images. "
                "Put the channels last, or give a list."
            )
        return [array] if is_one or array.ndim < 3 else list(array)

    def files_at(self, path: Path) -> list[str]:
        """Returns the file, or the photos or .npy images at any depth in the folder, sorted."""
        if not path.exists():
            raise ValueError(f"There is no file or folder {path}. Name an image, or a folder of them.")
        if not path.is_dir():
            return [str(path)]
        photos, arrays = support.photos_under(path), support.photos_under(path, arrays=True)
        if photos and (image := next(filter(self._is_one_image, arrays), None)):
            raise ValueError(
                f"{path} holds both photos and .npy images, such as {image}. Give a folder of one kind."
            )
        if not (photos or arrays):
            raise ValueError(f"There are no photos or .npy images in {path}. Name one, or a folder of them.")
        return photos or arrays

    def _is_one_image(self, file: str) -> bool:
        try:
            return np.atleast_3d(np.load(file, mmap_mode="r")).shape == self.shape
        except (OSError, ValueError, EOFError):
            return False

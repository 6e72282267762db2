"""What each config is fed: real data where it is at hand, or else random inputs of the same shapes."""

import functools
import shutil
import string
from pathlib import Path
from typing import cast

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from input_pipeline.formats.listing import files_under, is_photo
from input_pipeline.formats.named.catalogue import KNOWN
from input_pipeline.formats.named.cifar import Cifar
from input_pipeline.formats.tfds_files import Name, find_prepared

_ARRAYS = ("cifar10", "cifar100", "mnist")
_TEST_EXAMPLES = 100
_PHOTO_CLASSES, _RANDOM_PHOTOS, _USUAL_PHOTO = 1000, 16, (375, 500)
_LARGE_PHOTO = 512, 683


class Inputs:
    """It downloads nothing, and writes only in `scratch`. `count` is how many photos or puzzles to make."""

    def __init__(self, scratch: Path, data_dir: Path | None, photos: Path | None, count: int) -> None:
        self._scratch, self._data_dir, self._count = scratch, data_dir, count
        self._own_photos = sorted(filter(is_photo, files_under(photos))) if photos else []
        if photos and not self._own_photos:
            raise ValueError(f"{photos} holds no photos. Give --photos a folder that does, or leave it out.")
        if data_dir and not any(map(self._is_at_hand, _ARRAYS)):
            raise ValueError(
                f"{data_dir} holds none of {', '.join(_ARRAYS)}. Check --data-dir, or leave it out."
            )

    def feed(self, config: ConfigDict) -> str:
        """Points `config` at its data, and says what that is."""
        name = config.dataset
        if name.startswith("generated_"):
            config.generator.size = self._count
            return "generated, as in training"
        if config.task == "segmentation":
            config.dataset = str(self._mask_folder())
            return "random JPEGs and masks"
        if config.task == "detection":
            config.dataset = str(self._box_folder())
            return "random JPEGs and boxes"
        if config.task == "siglip":
            config.dataset = str(self._caption_folder())
            return "random JPEGs and captions"
        if name not in _ARRAYS:
            config.update_from_flattened_dict(
                {"dataset": str(self.photo_folder), "photos.skip_bad_files": True}
            )
            return self.about_photos
        if self._is_at_hand(name):
            config.data_dir = str(self._data_dir)
            return "real"
        config.data_dir = str(self._scratch / "random" / name)
        if not (folder := Path(config.data_dir)).exists():
            folder.mkdir(parents=True)
            for file, content in (_random_mnist() if name == "mnist" else _random_cifar(name)).items():
                (folder / file).write_bytes(content)
        return "random pixels"

    def _is_at_hand(self, name: str) -> bool:
        if not (folder := self._data_dir):
            return False
        has_files = all(KNOWN[name].find(split, folder) for split in ("train", "test"))
        return has_files or bool(find_prepared(Name(name), folder))

    @property
    def about_photos(self) -> str:
        different = min(len(self._own_photos), self._count)
        return f"{different:,} real photos" if different else "random JPEGs"

    @functools.cached_property
    def photo_folder(self) -> Path:
        """A folder of links, in as many classes as ImageNet has. Its store has a copy for each link."""
        train = self._own_photos or [self._random_photo(seed) for seed in range(_RANDOM_PHOTOS)]
        # A recipe refuses a test split that repeats the train split.
        test = [self._random_photo(_RANDOM_PHOTOS + seed) for seed in range(_RANDOM_PHOTOS)]
        folder = self._scratch / "photos"
        for split, files, count in (("train", train, self._count), ("test", test, len(test))):
            for number in range(count):
                file = Path(files[number * len(files) // count])
                link = folder / split / f"{number % _PHOTO_CLASSES:03}" / f"{number}{file.suffix}"
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
        return folder

    def _mask_folder(self) -> Path:
        """Each mask is its photo's gray, in a few steps."""
        folder = self._scratch / "with masks"
        for seed in range(_RANDOM_PHOTOS):
            split = "test" if seed % 4 == 0 else "train"
            for kind in ("images", "masks"):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
            photo = Image.open(self._random_photo(seed, _LARGE_PHOTO))
            photo.save(folder / "images" / split / f"{seed}.jpg", quality=92)
            smooth = photo.convert("L").reduce(16).resize(photo.size)
            smooth.point(lambda level: level // 16).save(folder / "masks" / split / f"{seed}.png")
        return folder

    def _box_folder(self) -> Path:
        """Has YOLO's layout, with as many classes as COCO and as many boxes as its fullest photo."""
        folder = self._scratch / "with boxes"
        for seed in range(_RANDOM_PHOTOS):
            place = folder / ("test" if seed % 4 == 0 else "train")
            place.mkdir(parents=True, exist_ok=True)
            Image.open(self._random_photo(seed, _LARGE_PHOTO)).save(place / f"{seed}.jpg", quality=92)
            boxes = np.random.default_rng(seed).uniform(0.1, 0.9, (93, 4))
            np.savetxt(place / f"{seed}.txt", np.c_[np.arange(93) % 80, boxes], "%g")
        return folder

    def _caption_folder(self) -> Path:
        """Returns a folder of photos, each beside a text file of twelve random words."""
        folder = self._scratch / "with captions"
        for seed in range(2 * _RANDOM_PHOTOS):
            file = folder / ("test" if seed % 4 == 0 else "train") / f"{seed}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._random_photo(seed), file)
            letters = np.random.default_rng(seed).choice(list(string.ascii_lowercase), (12, 5))
            file.with_suffix(".txt").write_text(" ".join(map("".join, letters)))
        return folder

    def _random_photo(self, seed: int, size: tuple[int, int] = _USUAL_PHOTO) -> str:
        """Noise that fades with frequency as a photo's detail does, so it takes about as long to decode."""
        height, width = size
        frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / width
        noise = np.fft.rfft2(np.random.default_rng(seed).normal(size=(4, height, width)))
        gray, *tints = np.fft.irfft2(noise / frequencies, size)
        pixels = 128 + 40 * np.stack([gray + tint / 4 for tint in tints], axis=-1) / gray.std()
        file = self._scratch / f"{seed}-{height}.jpg"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, quality=92, subsampling=0)
        return str(file)


def _random_bytes(below: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, below, shape, np.uint8)


def _random_mnist() -> dict[str, bytes]:
    """In the publisher's form, so that the configs run as they are."""
    files = {}
    for prefix, count in (("train", 60_000), ("t10k", _TEST_EXAMPLES)):
        for kind, array in (
            ("images", _random_bytes(256, count, 28, 28)),
            ("labels", _random_bytes(10, count)),
        ):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4")
            files[f"{prefix}-{kind}-idx{array.ndim}-ubyte"] = header.tobytes() + array.tobytes()
    return files


def _random_cifar(name: str) -> dict[str, bytes]:
    cifar, files = cast(Cifar, KNOWN[name]), {}
    classes = (10,) if name == "cifar10" else (20, 100)
    for label, count in zip(cifar.labels.values(), classes, strict=True):
        files[label.names_file] = "\n".join(map(str, range(count))).encode()
    for split, size in (("train", 50_000), ("test", _TEST_EXAMPLES)):
        rows = size // len(cifar.batches[split])
        records = np.column_stack(
            [*(_random_bytes(each, rows) for each in classes), _random_bytes(256, rows, 3072)]
        )
        files |= {f"{batch}.bin": records.tobytes() for batch in cifar.batches[split]}
    return files

"""What `latents`, `image_text` and `boxes` compare with. It runs alone, in an environment that has the peers.

It reads a request from each line of its input, as the JSON of [function, *arguments], and prints the answer.
Its loaders stop at PyTorch's tensors, so they are spared the conversion to JAX that ours includes.
"""

import functools
import io
import json
import os
import random
import string
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

_WARM_UP_SECONDS = 1.0
_PIXELS, _TOKENS = 224, 64


def versions(*packages: str) -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in packages)


def autoencode(name: str, folder: str) -> None:
    """Saves diffusers' moments of images.npy, and what it decodes from latents.npy."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL.from_pretrained(name)
    images, latents = (
        torch.from_numpy(np.load(f"{folder}/{each}.npy")).permute(0, 3, 1, 2)
        for each in ("images", "latents")
    )
    with torch.inference_mode():
        moments = model.encode(images).latent_dist
        results = {"mean": moments.mean, "std": moments.std, "decoded": model.decode(latents).sample}
    for key, values in results.items():
        np.save(f"{folder}/their_{key}.npy", values.permute(0, 2, 3, 1).numpy())


def write_latents(folder: str, count: int) -> None:
    """Repeats moments.npy in one file for each image, as PyTorch's files and as NumPy's."""
    moments = np.load(f"{folder}/moments.npy").transpose(0, 1, 4, 2, 3).copy()
    for number in range(count):
        own = moments[number % len(moments)]
        torch.save({"image": torch.tensor(own), "label": number % 1000}, f"{folder}/{number}.pt")
        np.save(f"{folder}/{number}.npy", own)


class _LatentFiles(torch.utils.data.Dataset):
    def __init__(self, folder: str, count: int, suffix: str) -> None:
        self.folder, self.count, self.suffix = folder, count, suffix

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> tuple[torch.Tensor, int]:
        path, side = f"{self.folder}/{number}.{self.suffix}", random.getrandbits(1)
        if self.suffix == "npy":
            return torch.from_numpy(np.load(path)[side]), number % 1000
        saved = torch.load(path, weights_only=False)  # It is faster than the default.
        return saved["image"][side], saved["label"]


def _sampled(examples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    moments, labels = zip(*examples, strict=True)
    mean, std = torch.stack(moments).float().chunk(2, dim=1)
    return torch.randn(mean.shape).mul_(std).add_(mean).mul_(0.18215), torch.tensor(labels)


def time_latents(folder: str, count: int, suffix: str, batch_size: int, workers: int, seconds: float) -> Any:
    files = _LatentFiles(folder, count, suffix)
    sampler = torch.utils.data.RandomSampler(files, num_samples=1000 * count)  # No epoch restarts a worker.
    loader = torch.utils.data.DataLoader(
        files, batch_size, sampler=sampler, num_workers=workers, collate_fn=_sampled
    )
    return _timed(loader, seconds)


def process_for_siglip(name: str, folder: str, paths: list[str], captions: list[str]) -> str:
    """Saves the pixels and the tokens of transformers' processor, and returns its classes' names."""
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(name)
    images = [Image.open(path).convert("RGB") for path in paths]
    made = processor(text=captions, images=images, padding="max_length", truncation=True, return_tensors="np")
    np.save(f"{folder}/their_pixels.npy", made["pixel_values"].transpose(0, 2, 3, 1))
    np.save(f"{folder}/their_tokens.npy", made["input_ids"])
    return f"{type(processor.image_processor).__name__} and {type(processor.tokenizer).__name__}"


@functools.cache
def _tokenizer(name: str) -> Callable[[str], list[int]]:
    """Calls SentencePiece directly, as ours does. That is faster than transformers' class around it."""
    import huggingface_hub
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(huggingface_hub.hf_hub_download(name, "spiece.model"))
    no_punctuation = str.maketrans("", "", string.punctuation)
    return lambda text: model.encode(text.lower().translate(no_punctuation))


def _pair(tokenizer: Any, resizer: str, sample: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    ids = tokenizer(sample["txt"].decode())[: _TOKENS - 1]
    tokens = np.ones(_TOKENS, np.int32)  # 1 both ends a caption and pads it.
    tokens[: len(ids)] = ids
    photo: Image.Image = Image.open(io.BytesIO(sample["jpg"]))
    if photo.mode != "RGB":
        photo = photo.convert("RGB")
    if resizer == "Pillow":
        return np.asarray(photo.resize((_PIXELS, _PIXELS), Image.Resampling.BICUBIC)), tokens
    pixels = torch.from_numpy(np.asarray(photo))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(pixels, (_PIXELS, _PIXELS), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0).numpy(), tokens


def _scaled(batches: Iterable[Any]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Scales in the main process, so that the workers send bytes, which is the faster way."""
    for images, tokens in batches:
        yield images.float().mul_(2 / 255).sub_(1), tokens


def time_webdataset(
    shards: list[str], name: str, resizer: str, batch_size: int, workers: int, seconds: float
) -> Any:
    import webdataset

    samples = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(1000)
    batches = samples.map(functools.partial(_pair, _tokenizer(name), resizer)).batched(batch_size)
    return _timed(_scaled(torch.utils.data.DataLoader(batches, None, num_workers=workers)), seconds)


def move_boxes(examples: list[Any]) -> list[Any]:
    """Takes each example's boxes through torchvision's functions, given as (name, arguments) pairs."""
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional

    results = []
    for rows, size, calls in examples:
        boxes = tv_tensors.BoundingBoxes(torch.tensor(rows), format="XYXY", canvas_size=size)
        for name, arguments in calls:
            boxes = getattr(functional, name)(boxes, *arguments)
        results.append(boxes.tolist())
    return results


class _JitteredPhotos(torch.utils.data.Dataset):
    """Flips photos, and applies large-scale jitter to them and their boxes. The files are in memory."""

    def __init__(self, examples: list[Any], library: str, size: int) -> None:
        self.examples = [(Path(x).read_bytes(), np.float32(y), np.int64(z)) for x, y, z in examples]
        self.size, self.slots = size, max(len(labels) for _, _, labels in examples)
        self.jitter = getattr(self, f"_with_{library}")

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, number: int) -> tuple[Any, np.ndarray, np.ndarray]:
        return self.example(number)

    def whole_batch(self, numbers: list[int]) -> tuple[torch.Tensor, ...]:
        """Has OpenCV write each image straight into the batch."""
        images = np.zeros((len(numbers), self.size, self.size, 3), np.uint8)
        _, boxes, labels = zip(*map(self.example, numbers, images), strict=True)
        return tuple(map(torch.from_numpy, (images, np.stack(boxes), np.stack(labels))))

    def example(self, number: int, *out: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        data, boxes, labels = self.examples[number]
        image, boxes, labels = self.jitter(data, boxes.reshape(-1, 4), labels, *out)
        all_boxes, all_labels = np.zeros((self.slots, 4), np.float32), np.full(self.slots, -1)
        all_boxes[: len(labels)], all_labels[: len(labels)] = boxes, labels
        return image, all_boxes, all_labels

    @functools.cached_property
    def _torchvision_steps(self) -> Any:
        from torchvision.transforms import v2

        def crop_or_pad(image: Any, target: Any) -> Any:
            """Does what FixedSizeCrop does in torchvision's reference for detection."""
            spare = [side - self.size for side in v2.functional.get_size(image)]
            corner, size = [random.randint(0, max(x, 0)) for x in spare], [self.size] * 2
            image, boxes = (v2.functional.crop(x, *corner, *size) for x in (image, target["boxes"]))
            return image, target | {"boxes": boxes}

        jitter = v2.ScaleJitter((self.size, self.size))
        return v2.Compose([v2.RandomHorizontalFlip(), jitter, crop_or_pad, v2.SanitizeBoundingBoxes()])

    def _with_torchvision(self, data: bytes, boxes: np.ndarray, labels: np.ndarray) -> Any:
        from torchvision import tv_tensors
        from torchvision.io import decode_jpeg

        image = tv_tensors.Image(decode_jpeg(torch.frombuffer(data, dtype=torch.uint8), mode="RGB"))
        moved = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:])
        image, target = self._torchvision_steps(image, {"boxes": moved, "labels": torch.from_numpy(labels)})
        return image.as_subclass(torch.Tensor), target["boxes"].numpy(), target["labels"].numpy()

    @functools.cached_property
    def _albumentations_steps(self) -> Any:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask PyPI for its latest version.
        import albumentations as a

        size = self.size
        steps = [
            a.HorizontalFlip(),
            a.RandomScale((-0.9, 1.0), p=1),
            a.PadIfNeeded(size, size, position="top_left"),
        ]
        options = a.BboxParams("pascal_voc", ["labels"], clip=True, filter_invalid_bboxes=True)
        return a.Compose([a.LongestMaxSize(size), *steps, a.RandomCrop(size, size)], options)

    def _with_albumentations(self, data: bytes, boxes: np.ndarray, labels: np.ndarray) -> Any:
        made = self._albumentations_steps(image=_decoded_by_opencv(data), bboxes=boxes, labels=labels)
        return made["image"], np.reshape(made["bboxes"], (-1, 4)), made["labels"]

    def _with_opencv(self, data: bytes, boxes: np.ndarray, labels: np.ndarray, out: Any = None) -> Any:
        """Is written by hand, so that it resizes only the part of the photo that the crop keeps."""
        import cv2

        image = _decoded_by_opencv(data)
        sides = np.array(image.shape[1::-1])
        scale = random.uniform(0.1, 2.0) * self.size / sides.max()
        shown = np.minimum(np.maximum(sides * scale, 1).astype(int), self.size)
        read = np.clip((shown / scale).round().astype(int), 1, sides)
        left, top = (random.randint(0, spare) for spare in sides - read)
        image, boxes = image[top : top + read[1], left : left + read[0]], boxes - [left, top, left, top]
        if random.getrandbits(1):
            image, boxes = (
                cv2.flip(image, 1),
                boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [read[0], 0, read[0], 0],
            )
        out = np.zeros((self.size, self.size, 3), np.uint8) if out is None else out
        cv2.resize(image, shown, out[: shown[1], : shown[0]])
        boxes = (boxes * np.tile(shown / read, 2)).clip(0, np.tile(shown, 2))
        is_kept = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= 1
        return out, boxes[is_kept], labels[is_kept]


def _decoded_by_opencv(data: bytes) -> Any:
    import cv2

    cv2.setNumThreads(0)
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)


def time_jitter(
    examples: list[Any], library: str, size: int, batch_size: int, workers: int, seconds: float
) -> Any:
    photos = _JitteredPhotos(examples, library, size)
    sampler = torch.utils.data.RandomSampler(photos, num_samples=1 << 20)
    loader = torch.utils.data.DataLoader(photos, batch_size, sampler=sampler, num_workers=workers)
    return _timed(loader, seconds)


def time_jitter_in_spdl(examples: list[Any], size: int, batch_size: int, threads: int, seconds: float) -> Any:
    from spdl.pipeline import PipelineBuilder

    photos, threads = _JitteredPhotos(examples, "opencv", size), max(threads, 1)
    numbers = iter(lambda: random.choices(range(len(photos)), k=batch_size), None)
    builder = PipelineBuilder().add_source(numbers).pipe(photos.whole_batch, concurrency=threads)
    pipeline = builder.add_sink(2 * threads).build(num_threads=threads, use_thread_output_queue=True)
    with pipeline.auto_stop():
        return _timed(pipeline, seconds)


def _timed(loader: Iterable[Any], seconds: float) -> tuple[float, float, float]:
    """Returns the examples a second, and the mean and the deviation of a batch's first array."""
    batches = iter(loader)
    first = next(batches)[0].float()
    for duration in (_WARM_UP_SECONDS, seconds):
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration:
            count += len(next(batches)[0])
    return count / elapsed, first.mean().item(), first.std().item()


def _serve() -> None:
    """Answers requests until the input ends."""
    warnings.simplefilter("ignore", UserWarning)  # Some trials have more workers than cores.
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    _serve()

"""timm's and torchvision's own transforms, on Pillow's images, under a DataLoader."""

import io
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.contenders import numpy_work
from benchmarks.workloads import Job
from input_pipeline.io.resources import usable_cores


def _transform(name: str) -> Any:
    if name == "label_map":
        fill = {tv_tensors.Mask: 255, "others": 0}
        return v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(224, pad_if_needed=True, fill=fill)])
    if name == "antialiased":
        return v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    if name == "rand_augment":
        from timm.data import auto_augment, transforms

        policy = auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", {})
        return v2.Compose(
            [transforms.RandomResizedCropAndInterpolation(224), v2.RandomHorizontalFlip(), policy]
        )
    return v2.Compose(
        [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([_blurred], 0.5),
        ]
    )


def _blurred(image: Image.Image) -> Image.Image:
    """Applies Pillow's blur, as DINO does. It is faster than torchvision's."""
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


class _Examples(torch.utils.data.Dataset):
    def __init__(self, job: Job) -> None:
        self.name, self.transform = job.name, _transform(job.name)
        self.images, self.labels = numpy_work.arrays(job)

    def __getitem__(self, number: int) -> tuple[Any, Any]:
        photo, label = Image.open(io.BytesIO(self.images[number])).convert("RGB"), self.labels[number]
        if self.name == "label_map":
            factor = random.uniform(0.5, 2.0)
            size = round(factor * photo.width), round(factor * photo.height)
            mask = tv_tensors.Mask(Image.open(io.BytesIO(label)).resize(size, Image.Resampling.NEAREST))
            image, mask = self.transform(photo.resize(size, Image.Resampling.BILINEAR), mask)
            return np.array(image), mask.numpy()[0]
        if self.name == "views":
            return np.stack([self.transform(photo), self.transform(photo)]), label
        return np.array(self.transform(photo)), label


def batches(job: Job) -> Iterator[Any]:
    data = _Examples(job)
    ids = numpy_work.shuffled_ids(len(data.labels), job.batch_size)
    workers: Any = {"num_workers": usable_cores(), "multiprocessing_context": "fork"}
    loader: Any = torch.utils.data.DataLoader(data, batch_sampler=ids, **workers)
    return map(numpy_work.finisher(job), ((images.numpy(), labels.numpy()) for images, labels in loader))

"""FFCV, from its own file. It stores photos only by encoding them again, here at quality 90."""

import itertools
import multiprocessing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import simplejpeg
from ffcv import fields, transforms
from ffcv.fields import decoders
from ffcv.loader import Loader, OrderOption
from ffcv.writer import DatasetWriter

from benchmarks.contenders import numpy_work
from benchmarks.workloads import Job
from input_pipeline.io.resources import usable_cores


class _Decoded(list):
    """Pairs whose JPEG is decoded when it is asked for, as they would not all fit in memory."""

    def __getitem__(self, number: Any) -> Any:
        data, label = super().__getitem__(number)
        return simplejpeg.decode_jpeg(data, strict=False), label


def _write(job: Job, path: Path) -> None:
    gray = job.name in ("mnist", "lra")
    images = numpy_work.arrays(job)[0] if gray or job.is_photos else job.source().column("image")
    examples = list(zip(images, job.source().column("label").tolist(), strict=True))
    if gray:
        field = fields.NDArrayField(images.dtype, images.shape[1:])
    else:
        field = fields.RGBImageField("jpg" if job.is_photos else "raw", jpeg_quality=90)
    writer = DatasetWriter(
        str(path), {"image": field, "label": fields.IntField()}, num_workers=usable_cores()
    )
    multiprocessing.set_start_method("fork", force=True)  # views of the store cannot be pickled
    writer.from_indexed_dataset(_Decoded(examples) if job.is_photos else examples)


def _image_steps(job: Job) -> list[Any]:
    flip, crop = transforms.RandomHorizontalFlip(), decoders.RandomResizedCropRGBImageDecoder
    if job.is_photos:
        return [crop((224, 224)), flip]
    return {
        "augment": [decoders.SimpleRGBImageDecoder(), flip, transforms.RandomTranslate(4)],
        "bit": [crop((128, 128), scale=(0.64, 0.64), ratio=(1, 1)), flip],  # its nearest to 160 then 128
    }.get(job.name, [decoders.NDArrayDecoder()])


def batches(job: Job) -> Iterator[Any]:
    if not (path := job.scratch / f"{job.name}.beton").exists():
        _write(job, path)
    pipelines = {"image": _image_steps(job), "label": [decoders.IntDecoder()]}
    loader = Loader(str(path), job.batch_size, usable_cores(), order=OrderOption.RANDOM, pipelines=pipelines)
    endless = itertools.chain.from_iterable(itertools.repeat(loader))
    return map(numpy_work.finisher(job), ((images, labels[:, 0]) for images, labels in endless))

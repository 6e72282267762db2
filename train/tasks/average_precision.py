"""Scores a detector's boxes as COCO does, through pycocotools."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import input_pipeline as ip
from input_pipeline import support
from train.tasks.base import Scores

# The suffixes that name the first six numbers of COCO's summary.
_SUFFIXES = ("", "_50", "_75", "_small", "_medium", "_large")


def coco_scores(source: ip.Source, found: np.ndarray, class_names: Sequence[str]) -> Scores:
    """Returns COCO's average precisions, from pycocotools. Crowds and difficult objects are ignored.

    Args:
        source: The images' true boxes.
        found: Each example's predictions, as `Detection.predict` gives them but in the original pixels.
        class_names: The classes' names.
    """
    from pycocotools.cocoeval import COCOeval  # Other tasks work without it.

    names = ["boxes", "box_labels", "box_crowd", "box_difficult", "box_area"]
    columns = {name: source.column(name) for name in names if name in source.info.fields}
    truths: list[dict[str, Any]] = []
    answers: list[dict[str, Any]] = []
    for row, scale in enumerate(support.original_scales(source, np.arange(len(source)))):
        objects = {name: column[row] for name, column in columns.items()}
        boxes = objects["boxes"] * scale
        areas = objects.get("box_area", (boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
        # An object whose area is in no range is ignored. Unlike a crowd, it excuses only a matching box.
        areas = np.where(objects.get("box_difficult", False), -1, areas)
        crowds = objects.get("box_crowd", np.zeros(len(boxes), bool))
        truths += _records(row, boxes, objects["box_labels"], {"iscrowd": crowds, "area": areas})
        rows = found[row][found[row][:, 5] >= 0]
        answers += _records(row, rows[:, :4], rows[:, 5], {"score": rows[:, 4]})
    with contextlib.redirect_stdout(io.StringIO()):
        sizes = len(source), len(class_names)
        evaluation = COCOeval(_indexed(truths, *sizes), _indexed(answers, *sizes), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    scores = {
        f"mean_average_precision{suffix}": value
        for suffix, value in zip(_SUFFIXES, evaluation.stats, strict=False)
        if value >= 0
    }
    by_class = evaluation.eval["precision"][..., 0, -1].mean(axis=(0, 1))  # This is -1 for an absent class.
    present = {name: float(value) for name, value in zip(class_names, by_class, strict=True) if value >= 0}
    return {"mean_average_precision": np.nan, **scores, "class_average_precision": present}


def _records(
    image: int, boxes: np.ndarray, labels: np.ndarray, more: Mapping[str, Any]
) -> list[dict[str, Any]]:
    sizes = boxes[:, 2:] - boxes[:, :2]
    columns = {
        "bbox": np.c_[boxes[:, :2], sizes],
        "category_id": labels.astype(int),
        "area": sizes.prod(axis=1),
        **more,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [{"image_id": image, **dict(zip(columns, row, strict=True))} for row in rows]


def _indexed(records: list[dict[str, Any]], num_images: int, num_classes: int) -> Any:
    from pycocotools.coco import COCO

    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(num_images)],
        "categories": [{"id": number} for number in range(num_classes)],
        # pycocotools never counts an annotation with the id 0 as found.
        "annotations": [record | {"id": number} for number, record in enumerate(records, 1)],
    }
    coco.createIndex()
    return coco

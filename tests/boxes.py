"""Scenes of painted rectangles, and writers of their boxes in each published format."""

import csv
import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.helpers import write_files
from tests.photos import encoded

CLASSES = ["blue", "green", "red"]
CATEGORY_IDS = [2, 5, 90]


class Scene(NamedTuple):
    name: str
    split: str
    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray

    @property
    def file(self):
        return f"{self.name}.png"

    @property
    def data(self):
        return encoded(Image.fromarray(self.image), "PNG")

    @property
    def sides(self):
        return np.tile(self.image.shape[1::-1], 2)

    @property
    def sized(self):
        return np.c_[self.boxes[:, :2], self.boxes[:, 2:] - self.boxes[:, :2]]


def painted_scenes(count, sizes=((100, 120), (112, 96)), seed=0):
    """Each class's box, if a scene has one, is 255 in that class's channel. Every fifth scene has none."""
    generator, scenes = np.random.default_rng(seed), []
    for number in range(count):
        height, width = sizes[number % len(sizes)]
        image = generator.integers(8, size=(height, width, 3), dtype=np.uint8)
        labels = generator.permutation(3)[: (3, 2, 3, 1, 0)[number % 5]]
        starts = generator.integers(0, [width // 2, height // 2], (len(labels), 2))
        boxes = np.c_[starts, starts + generator.integers(12, [width // 2, height // 2], (len(labels), 2))]
        for (left, top, right, bottom), label in zip(boxes, labels, strict=True):
            image[top:bottom, left:right, 2 - label] = 255
        scenes.append(Scene(f"s{number}", "val" if number % 3 == 2 else "train", image, boxes, labels))
    return scenes


def voc_xml(scene):
    objects = "".join(
        f"<object><name>{CLASSES[label]}</name><difficult>{int(label == 1)}</difficult>"
        "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
        f"<bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{r}</xmax><ymax>{b}</ymax></bndbox></object>"
        for (x, y, r, b), label in zip(scene.boxes, scene.labels, strict=True)
    )
    size = "<size><width>0</width><height>0</height></size>"
    return f"<annotation><filename>stale.jpg</filename>{size}{objects}</annotation>".encode()


def yolo_text(scene):
    centred = np.c_[(scene.boxes[:, :2] + scene.boxes[:, 2:]) / 2, scene.sized[:, 2:]] / scene.sides
    rows = zip(scene.labels, centred, strict=True)
    return "".join(f"{label} {' '.join(f'{x:.8f}' for x in box)}\n" for label, box in rows).encode()


def write_beside(root, scenes, image, annotation, content):
    """`image` and `annotation` are paths with {split} and {name}. An empty annotation gets no file."""
    for scene in scenes:
        names = scene._asdict()
        write_files(root, {image.format(**names): scene.data})
        if content(scene):
            write_files(root, {annotation.format(**names): content(scene)})
    return root


def write_voc(root, scenes):
    for split in {scene.split for scene in scenes}:
        names = "\n".join(scene.name for scene in scenes if scene.split == split)
        write_files(root, {f"ImageSets/Main/{split}.txt": names.encode()})
    return write_beside(root, scenes, "JPEGImages/{name}.png", "Annotations/{name}.xml", voc_xml)


def write_yolo(root, scenes, image="images/{split}/{name}.png", text="labels/{split}/{name}.txt", more=""):
    write_files(root, {"data.yaml": f"names: {dict(enumerate(CLASSES))}\n{more}".encode()})
    return write_beside(root, scenes, image, text, yolo_text)


def coco_content(scenes):
    images, annotations = [], []
    for scene in scenes:
        number, (height, width, _) = int(scene.name[1:]), scene.image.shape
        images.append({"id": number, "file_name": scene.file, "width": width, "height": height})
        for box, label in zip(scene.sized.tolist(), scene.labels, strict=True):
            own = {"image_id": number, "category_id": CATEGORY_IDS[label], "bbox": box, "segmentation": [[1]]}
            annotations.append(own | {"id": 908400386912 * len(annotations), "area": 7.5})
    categories = [{"id": n, "name": name} for n, name in zip(CATEGORY_IDS, CLASSES, strict=True)]
    return {"images": images, "annotations": annotations, "categories": categories[::-1]}


def write_coco(root, scenes, change=lambda content: None):
    for split in {scene.split for scene in scenes}:
        own = [scene for scene in scenes if scene.split == split]
        change(content := coco_content(own))
        write_files(root, {f"{split}2017/{scene.file}": scene.data for scene in own})
        write_files(root, {f"annotations/instances_{split}2017.json": json.dumps(content).encode()})
    return root


def write_csv(root, scenes, columns=("xmin", "ymin", "xmax", "ymax"), numbers=lambda scene: scene.boxes):
    write_files(root, {f"images/{scene.file}": scene.data for scene in scenes})
    rows = [
        (rank, [scene.file, scene.split, *box, label])
        for scene in scenes
        for rank, (box, label) in enumerate(
            [*zip(numbers(scene), np.array(CLASSES)[scene.labels], strict=True)]
            or [([""] * len(columns), "")]
        )
    ]
    with (root / "boxes.csv").open("w", newline="") as file:  # An image's rows are not together.
        ordered = (row for _, row in sorted(rows, key=lambda pair: pair[0]))
        csv.writer(file).writerows([["filename", "split", *columns, "class"], *ordered])
    return root


def write_metadata(root, scenes):
    for split in {scene.split for scene in scenes}:
        own = [scene for scene in scenes if scene.split == split]
        objects = ({"bbox": x.sized.tolist(), "categories": [CLASSES[n] for n in x.labels]} for x in own)
        lines = (json.dumps({"file_name": x.file, "objects": y}) for x, y in zip(own, objects, strict=True))
        write_files(root, {f"{split}/{scene.file}": scene.data for scene in own})
        write_files(root, {f"{split}/metadata.jsonl": "\n".join(lines).encode()})
    return root


def write_parquet(root, scenes):
    """A list of records for each image, with the classes' names in Hugging Face's metadata."""
    features = {"objects": [{"bbox": {}, "category": {"_type": "ClassLabel", "names": CLASSES}}]}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    root.mkdir(exist_ok=True)
    for split in {scene.split for scene in scenes}:
        rows = [
            {
                "image": {"bytes": scene.data, "path": scene.file},
                "license": int(scene.name[1:]) % 2,
                "objects": [
                    {"bbox": box, "category": label}
                    for box, label in zip(scene.sized.tolist(), scene.labels.tolist(), strict=True)
                ],
            }
            for scene in scenes
            if scene.split == split
        ]
        pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), root / f"{split}.parquet")
    return root

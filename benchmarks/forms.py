"""Writes the same labelled photos in each supported format, with that format's own package."""

import csv
import io
import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

_ROWS_PER_SHARD = 2000


class Photos(NamedTuple):
    files: Sequence[bytes]
    labels: Sequence[int]
    class_names: list[str]
    suffix: str = "jpg"

    def paths(self) -> list[str]:
        return [f"{self.class_names[label]}/{row:06}.{self.suffix}" for row, label in enumerate(self.labels)]


def class_folders(photos: Photos, folder: Path) -> Path:
    for path, data in zip(photos.paths(), photos.files, strict=True):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return folder


def parquet(photos: Photos, folder: Path, split: str = "train") -> Path:
    """One file, laid out as on Hugging Face."""
    import datasets

    features = datasets.Features(
        {"img": datasets.Image(), "label": datasets.ClassLabel(names=photos.class_names)}
    )
    (folder / "data").mkdir(parents=True, exist_ok=True)
    rows = {"img": [{"bytes": data, "path": None} for data in photos.files], "label": photos.labels}
    datasets.Dataset.from_dict(rows, features).to_parquet(folder / f"data/{split}-00000-of-00001.parquet")
    return folder


def shards(photos: Photos, folder: Path) -> Path:
    import webdataset

    folder.mkdir(parents=True)
    with webdataset.ShardWriter(str(folder / "train-%03d.tar"), _ROWS_PER_SHARD, verbose=0) as writer:
        for row, (data, label) in enumerate(zip(photos.files, photos.labels, strict=True)):
            writer.write({"__key__": f"{row:06}", photos.suffix: data, "cls": label})
    return folder


def csv_list(photos: Photos, folder: Path) -> Path:
    """Ids with no suffix, of files in a folder beside it."""
    class_folders(photos._replace(class_names=["images"] * len(photos.class_names)), folder)
    with (folder / "train.csv").open("w", newline="") as file:
        rows = ((f"{row:06}", photos.class_names[label]) for row, label in enumerate(photos.labels))
        csv.writer(file).writerows([("id", "species"), *rows])
    return folder / "train.csv"


def json_lines(photos: Photos, folder: Path) -> Path:
    flat = photos._replace(class_names=["images"] * len(photos.class_names))
    rows = (
        {"file_name": path, "label": label} for path, label in zip(flat.paths(), flat.labels, strict=True)
    )
    (class_folders(flat, folder) / "metadata.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
    return folder


def _pixels(photos: Photos) -> np.ndarray:
    """The photos must have one size."""
    distinct = {x: ImageOps.exif_transpose(Image.open(io.BytesIO(x))).convert("RGB") for x in {*photos.files}}
    return np.stack([np.asarray(distinct[data]) for data in photos.files])


def npz(photos: Photos, folder: Path) -> Path:
    folder.mkdir(parents=True)
    np.savez(folder / "arrays.npz", x_train=_pixels(photos), y_train=np.array(photos.labels)[:, None])
    return folder / "arrays.npz"


def npy(photos: Photos, folder: Path) -> Path:
    folder.mkdir(parents=True)
    np.save(folder / "images.npy", _pixels(photos))
    np.save(folder / "labels.npy", photos.labels)
    return folder / "images.npy"


def _packed(kind: str, write: Callable[[Photos, Path], Path]) -> Callable[[Photos, Path], Path]:
    def pack(photos: Photos, folder: Path) -> Path:
        write(photos, folder / "loose/wrapper")
        archive = shutil.make_archive(str(folder / "download"), kind, folder / "loose")
        shutil.rmtree(folder / "loose")
        return Path(archive)

    return pack


FORMS: dict[str, Callable[[Photos, Path], Path]] = {
    "Class folders": class_folders,
    "Parquet": parquet,
    "WebDataset": shards,
    "CSV": csv_list,
    "JSON Lines": json_lines,
    ".npz": npz,
    ".npy": npy,
    ".zip of a CSV": _packed("zip", csv_list),
    ".tar.gz of Parquet": _packed("gztar", parquet),
}

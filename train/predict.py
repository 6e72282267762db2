"""`--mode=predict` writes a trained model's prediction for each image in a folder.

`--inputs` names one image file or a folder, which is searched at any depth for encoded images or `.npy`
images. The images are processed as in `Run.predict`, in the order of their paths. Classifiers, regressors,
segmenters, detectors and SigLIP runs can predict, and so can a task of your own that defines `predict`.
SimCLR and the generative tasks cannot.

The predictions go to `predictions.jsonl` in the workdir, or to the `.jsonl` or `.csv` file that `--output`
names. They are printed too. An existing file is overwritten only if it holds earlier predictions. Each line
has the image's `path`, and these keys:

| Kind of run | Keys |
|---|---|
| `softmax` loss | `label` (the class number), `class` (its name) and `probability` |
| `sigmoid` loss | `classes` (those with a probability of at least 0.5) and all the `probabilities` |
| `mse` loss | `values` |
| SigLIP | `values`, which is the image's unit vector |
| Segmentation | `classes` (those found in the image) and `mask` (the path of a PNG file) |

A file that cannot be read gets the key `error` instead of a prediction.

**Masks.** A mask is a palette PNG of class numbers, at the size of its image. The masks go in
`predictions_masks/` in the workdir, or in `NAME_masks/` beside an `--output` called `NAME.jsonl` or
`NAME.csv`.

**CSV files.** A CSV file has the same columns, except that each of the `probabilities` or `values` gets a
column under its own name. Text that a spreadsheet would run or convert, such as `=1+1`, `007`, `#N/A` or
`MARCH1`, is prefixed with an apostrophe. JSON Lines keeps such text unchanged. A CSV file that has non-ASCII
text starts with a UTF-8 byte order mark.

**Detectors.** A detector writes `predictions.json`, or another `.json` file, in COCO's format for results.
Its `--inputs` can also be a COCO annotation file. An image that cannot be read stops the command. Each box
has:

- `file_name` and `image_id`. The id comes from the annotation file if there is one. Otherwise it is the
  image's path under `--inputs`, without the suffix.
- `class` and `category_id`. The id is COCO's if the training data had such ids, and otherwise the class
  number.
- `bbox`, which is the left, top, width and height in the pixels of the original image.
- `score`. Up to 100 boxes per image that score at least 0.01 are written, so apply your own threshold. Scores
  rank the boxes, and are lower than probabilities would be.
"""

import codecs
import collections
import csv
import io
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

import input_pipeline as ip
from input_pipeline import support
from input_pipeline.support import class_colours
from train import hosts, workdir
from train.export import Predictor
from train.predict_inputs import are_paths
from train.restore import open_run
from train.serialization import to_json
from train.tasks.base import Task
from train.user_code import NO_TRUST, Trust

_START_OF_PREDICTIONS = re.compile(
    rb'"path",".*","error"\r\n'
    rb'|{"path": ".*"(error|values|probability|probabilities|mask": ".*", "classes)": .*}\n'
    rb'|\[\n({"file_name": .*"score": |\n\])'
)

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH = "|".join([*_MONTHS, "sept", *(month[:3] for month in _MONTHS)])  # The longest spelling comes first.
# A spreadsheet takes these for numbers, but still shows the same characters.
_PLAIN_INTEGER = re.compile(r"0|[1-9][0-9]{0,10}")
# A spreadsheet would run or reformat these. Possessive quantifiers never backtrack, so matching is linear.
_SPREADSHEET_VALUE = re.compile(
    rf"""\s*+(?:
        [=+\-@'\uff1d\uff0b\uff0d\uff20].*  # a formula, or what would pass for our own apostrophe
        | \#.*  # an error value, such as N/A or DIV/0!, whose names depend on the language
        | (?=\D*+\d)(?:{_MONTH}|[ap]m|[\d\s.,:/%()$\u20ac\xa3+\-e])++  # a number, a date or a time
        | (?:true | false) \s*+
    )""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)

_log = logging.getLogger(__name__)


def predict(
    folder: str | Path,
    config: ConfigDict | None = None,
    trust: Trust = NO_TRUST,
    *,
    inputs: Path,
    output: str | Path | None = None,
) -> support.AnyPath:
    """Writes a line for each image file, sorted by path, to `output` and to standard output.

    A file that cannot be decoded gets a line with "error" in place of a prediction. Label maps go to a
    folder of PNGs beside `output`.

    Args:
        folder: The run's workdir.
        config: Replaces the run's own config, as in `open_run`.
        trust: Which of the user's code may be imported.
        inputs: An image file, or a folder of them. A detector also takes one of COCO's JSON files.
        output: A .jsonl or .csv file, or for a detector a .json. The default is "predictions" in the workdir.

    Returns:
        The file that was written.

    Raises:
        ValueError: If `inputs` has no images, or `output` has another suffix or holds something else.
    """
    if output:  # Check this first, because opening a run is slow.
        _check_may_overwrite(support.as_path(output))
    run = open_run(folder, config, trust, with_data=False)
    suffixes = (".json",) if run.task.answers == "boxes" else (".jsonl", ".csv")
    target = support.as_path(output) if output else support.as_path(folder) / f"predictions{suffixes[0]}"
    if target.suffix.lower() not in suffixes:
        raise ValueError(
            f"Predictions go to a {' or a '.join(suffixes)} file, not {output}. Change --output."
        )
    if not output:
        _check_may_overwrite(target)
    predictor = Predictor(run.task, run.model)
    if run.task.answers == "boxes":
        _write_coco_results(predictor, run.task, inputs, target)
        return target
    names = _column_names(run.task)
    paths = predictor.preprocessor.find_files(inputs)
    lines: list[dict[str, Any]] = [{"path": path} for path in paths]
    with predictor.preprocessor.open_files(paths, skip_bad_files=True) as source:
        for index, reason in source.info.skipped.items():
            lines[index]["error"] = reason.removeprefix(f"{paths[index]}: ")
        readable = [line for line in lines if "error" not in line]
        if run.task.answers == "label_map":
            mask_files = _mask_files(paths, inputs, target.with_name(f"{target.stem}_masks"))
            for index, line in enumerate(readable):
                labels = _segment(predictor, source[index]["image"])
                _write_mask(mask_files[line["path"]], labels)
                line["mask"] = str(mask_files[line["path"]])
                line["classes"] = [names[n] if names else str(n) for n in np.unique(labels).tolist()]
        else:
            batch_size = predictor.batch_size_for(len(source))
            batches = predictor.preprocessor.source_batches(source, batch_size)
            for indices, predictions in predictor.predict_batches(batches, batch_size):
                for index, prediction in zip(indices, predictions, strict=True):
                    readable[index] |= _describe_prediction(prediction.ravel(), run.task.answers, names)
    text = "".join(json.dumps(to_json(line, finite=True)) + "\n" for line in lines)
    workdir.write(target, _lines_to_csv(lines, names) if target.suffix.lower() == ".csv" else text)
    if hosts.is_first():
        print(text, end="")
    _log.info("Wrote %d lines to %s", len(paths), target)
    return target


def _check_may_overwrite(file: support.AnyPath) -> None:
    """Raises a ValueError unless a file is absent, is empty, or starts like the output of `predict`."""
    content = (support.read_file(file) or b"").removeprefix(codecs.BOM_UTF8)
    if content and not _START_OF_PREDICTIONS.match(content):
        raise ValueError(f"{file} exists, and holds no earlier predictions. Choose another --output.")


def _column_names(task: Task) -> list[str] | None:
    """Returns the names of a prediction's columns. A task's own values never take the classes' names."""
    label = task.data.info.fields.get("label")
    has_single_label = label is not None and label.shape in ((), (1,))
    if task.answers == "values" and has_single_label and type(task).class_names is Task.class_names:
        return None
    return task.class_names


def _describe_prediction(prediction: np.ndarray, answers: str, names: Sequence[str] | None) -> dict[str, Any]:
    """Returns one example's entries for its line. `answers` is the task's attribute of that name."""
    if answers == "values":
        return {"values": [float(str(value)) for value in prediction]}  # Keep only the dtype's own digits.
    names = names or [str(number) for number in range(len(prediction))]
    probabilities = [round(probability, 6) for probability in prediction.tolist()]
    if answers == "class":
        label = int(prediction.argmax())
        return {"label": label, "class": names[label], "probability": probabilities[label]}
    labels = np.flatnonzero(prediction >= 0.5).tolist()
    return {"classes": [names[label] for label in labels], "probabilities": probabilities}


def _write_coco_results(predictor: Predictor, task: Task, inputs: Path, target: support.AnyPath) -> None:
    """Writes a row for each box. An image's id is COCO's, or else its name, as a number if it is one."""
    if inputs.suffix.lower() == ".json":
        source = ip.load(inputs, box_format="")
        paths, ids = source.paths(slice(None)), source.column("image_id").tolist()
    else:
        paths = predictor.preprocessor.find_files(inputs)
        ids = [name.with_suffix("").as_posix() for name in _relative_names(paths, inputs).values()]
        ids = list(map(int, ids)) if all(map(str.isdecimal, ids)) else ids
    if len(set(ids)) < len(ids):
        ids = paths
    names, rows = task.class_names or [], []
    categories = task.data.info.category_ids or range(len(names))
    detections = detect_all(predictor, paths, skip_bad_files=False)
    for path, image_id, found in zip(paths, ids, detections, strict=True):
        assert found
        for box, label, score in zip(found["boxes"], found["box_labels"], found["scores"], strict=True):
            sized = np.r_[box[:2], box[2:] - box[:2]].astype(float).round(2).tolist()
            row = {"file_name": path, "image_id": image_id, "category_id": categories[label]}
            row |= {"class": names[label], "bbox": sized, "score": round(float(score), 5)}
            rows.append(json.dumps(row))
    workdir.write(target, "[\n" + ",\n".join(rows) + "\n]\n")
    _log.info("Wrote %d boxes in %d images to %s", len(rows), len(paths), target)


def detect_all(
    predictor: Predictor, inputs: Sequence[Any], *, skip_bad_files: bool
) -> list[dict[str, np.ndarray] | None]:
    """Returns each path's or image's boxes in its own pixels, best first, or None for a skipped file."""
    preprocessor, batch_size = predictor.preprocessor, predictor.batch_size_for(len(inputs))
    found: list[dict[str, np.ndarray] | None] = [None] * len(inputs)
    if not inputs:
        return found
    with preprocessor.open(inputs, skip_bad_files=skip_bad_files) as source:
        kept = np.setdiff1d(range(len(inputs)), list(source.info.skipped))
        batches = preprocessor.source_batches(source, batch_size)
        for ids, rows in predictor.predict_batches(batches, batch_size):
            boxes = support.boxes_before(preprocessor.resizing, rows[..., :4], *source.image_sizes(ids).T)
            for index, own, row in zip(kept[ids], boxes, rows, strict=True):
                is_box = (row[:, 5] >= 0) & (own[:, 2:] > own[:, :2]).all(axis=1)
                scores, labels = row[is_box, 4], row[is_box, 5].astype(np.int32)
                found[index] = {"boxes": own[is_box], "box_labels": labels, "scores": scores}
    return found


def segment_all(
    predictor: Predictor, inputs: Sequence[Any], *, skip_bad_files: bool
) -> list[np.ndarray | None]:
    """Returns the (H, W) class numbers of each path or image, or None for a file that was skipped."""
    if not are_paths(inputs):
        checked = map(predictor.preprocessor.check_image, inputs)
        return [_segment(predictor, ip.as_source([{"image": image}])[0]["image"]) for image in checked]
    with predictor.preprocessor.open_files(inputs, skip_bad_files=skip_bad_files) as source:
        label_maps = (_segment(predictor, source[index]["image"]) for index in range(len(source)))
        return [None if index in source.info.skipped else next(label_maps) for index in range(len(inputs))]


def _segment(predictor: Predictor, image: np.ndarray) -> np.ndarray:
    """Returns a class for each pixel. The image is scaled and padded as in evaluation, but never cropped."""
    preprocessor, batch_size = predictor.preprocessor, predictor.batch_size_for(1)
    canvas = np.array(preprocessor.shape[:2])
    size = _scaled_size(np.array(image.shape[:2]), canvas, preprocessor.framing)
    height, width = size.tolist()
    resizer = preprocessor._replace(shape=(height, width, preprocessor.shape[2]), framing=ip.chain())
    [(indices, resized)] = resizer.batches([image], batch_size, skip_bad_files=False)
    after = (canvas - size) // 2
    before = canvas - size - after
    padded = np.pad(resized, [(0, 0), *zip(before, after, strict=True), (0, 0)])
    [(_, [labels])] = predictor.predict_batches([(indices, padded)], batch_size)
    for axis in (0, 1):  # Each pixel of the image takes the class that lies under its centre.
        centres = before[axis] + (np.arange(image.shape[axis]) + 0.5) * size[axis] / image.shape[axis]
        labels = labels.take((centres * labels.shape[axis] / canvas[axis]).astype(int), axis)
    return labels


def _scaled_size(size: np.ndarray, canvas: np.ndarray, framing: ip.Transform) -> np.ndarray:
    """Returns the height and width that evaluation resizes an image to, shrunk to fit the canvas."""
    resize = next((step for step in framing.steps if isinstance(step, ip.resize)), None)
    if resize and resize.size:
        return canvas
    if resize and resize.short_side:
        size = size * resize.short_side // size.min()
    scale = min(*(canvas / size), 1)
    return np.maximum(size * scale, 1).round().astype(int)


def _relative_names(paths: Sequence[str], inputs: Path) -> dict[str, Path]:
    root = (inputs if inputs.is_dir() else inputs.parent).absolute()
    return {path: Path(path).absolute().relative_to(root) for path in paths}


def _mask_files(paths: Sequence[str], inputs: Path, folder: support.AnyPath) -> dict[str, support.AnyPath]:
    """Returns a PNG in `folder` for each path under `inputs`. Names that would collide keep their suffix."""
    relative = _relative_names(paths, inputs)
    uses = collections.Counter(name.with_suffix("") for name in relative.values())
    stems = {path: x if uses[x.with_suffix("")] > 1 else x.with_suffix("") for path, x in relative.items()}
    return {path: folder / f"{stem}.png" for path, stem in stems.items()}


def _write_mask(file: support.AnyPath, labels: np.ndarray) -> None:
    """Writes a PNG whose values are the class numbers, with a palette if there are enough colours."""
    colours = class_colours()
    has_palette = labels.max() < len(colours)
    image = Image.fromarray(labels.astype(np.uint8 if has_palette else np.uint16))
    if has_palette:
        image.putpalette(colours.tobytes())
    workdir.write_picture(file, image)


def _lines_to_csv(lines: list[dict[str, Any]], names: Sequence[str] | None) -> bytes:
    """Returns the lines as a CSV. Each number of a list gets a column, under its name if that is unique."""
    rows = [dict(line) for line in lines]
    for row in rows:
        if "classes" in row:
            row["classes"] = "; ".join(map(str, row["classes"]))
        for key in row.keys() & {"values", "probabilities"}:
            numbers = row.pop(key)
            are_distinct = len(set(names or ()) - {*row, "error"}) == len(numbers)
            headings = names if names and are_distinct else [f"{key}[{n}]" for n in range(len(numbers))]
            row |= zip(headings, numbers, strict=True)
    first_prediction = next(row for row in rows if "error" not in row)
    return as_csv(rows, [*first_prediction, "error"])


def as_csv(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> bytes:
    """Returns a CSV whose text a spreadsheet shows as it is, and never runs as a formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)  # No other locale's separator splits the text.
    writer.writerow(map(_escape_cell, columns))
    writer.writerows([_escape_cell(row.get(column, "")) for column in columns] for row in rows)
    text = buffer.getvalue()
    # Excel needs a byte order mark to read anything beyond ASCII as UTF-8.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig", errors="backslashreplace")


def _escape_cell(cell: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would take for something else."""
    if not isinstance(cell, str) or _PLAIN_INTEGER.fullmatch(cell):
        return cell
    return f"'{cell}" if _SPREADSHEET_VALUE.fullmatch(cell) or cell.startswith(("\t", "\r")) else cell

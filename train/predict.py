"""A finished model's answer for each photo in a folder, as a file."""

import codecs
import collections
import csv
import io
import json
import logging
import os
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
from train.restore import open_run
from train.serialization import to_json
from train.tasks.base import Task
from train.user_code import NO_TRUST, Trust

# A segmenter's answer at an image's own size, and as a PNG file that loads again as a mask.


def segmented(predictor: Predictor, image: np.ndarray) -> np.ndarray:
    """The image is scaled and padded as in evaluation, but shrunk where that would crop it."""
    frame, size, rows = predictor.frame, np.array(image.shape[:2]), predictor.rows_for(1)
    room, resize = (
        np.array(frame.shape[:2]),
        next((x for x in frame.steps.steps if isinstance(x, ip.resize)), None),
    )
    if resize and resize.short_side:
        size = size * resize.short_side // size.min()
    size = (
        room if resize and resize.size else np.maximum(size * min(*(room / size), 1), 1).round().astype(int)
    )
    sized = frame._replace(shape=(int(size[0]), int(size[1]), frame.shape[2]), steps=ip.chain())
    ((places, images),), after = sized.of_inputs([image], rows, skip_bad_files=False), (room - size) // 2
    before = room - size - after
    padded = np.pad(images, [(0, 0), *zip(before, after, strict=True), (0, 0)])
    ((_, (labels,)),) = predictor.answers([(places, padded)], rows)
    down, across = (
        ((start + (np.arange(own) + 0.5) * shown / own) * answered / whole).astype(int)
        for start, own, shown, answered, whole in zip(
            before, image.shape, size, labels.shape, room, strict=False
        )
    )
    return labels[down][:, across]


def of_inputs(
    predictor: Predictor, inputs: Sequence[Any], *, skip_bad_files: bool
) -> list[np.ndarray | None]:
    """None for a file that was skipped."""
    if not all(isinstance(each, str | os.PathLike) for each in inputs):
        photos = (ip.as_source([{"image": x}])[0]["image"] for x in map(predictor.frame.upright, inputs))
        return [segmented(predictor, photo) for photo in photos]
    with predictor.frame.files(inputs, skip_bad_files=skip_bad_files) as source:
        found = (segmented(predictor, source[row]["image"]) for row in range(len(source)))
        return [None if place in source.info.skipped else next(found) for place in range(len(inputs))]


def files_for(paths: Sequence[str], inputs: Path, folder: Path) -> dict[str, Path]:
    """Each photo's place under `inputs`, as a PNG. Where two differ only by their endings, those stay."""
    root = (inputs if inputs.is_dir() else inputs.parent).absolute()
    places = {path: Path(path).absolute().relative_to(root) for path in paths}
    uses = collections.Counter(place.with_suffix("") for place in places.values())
    stems = {path: x if uses[x.with_suffix("")] > 1 else x.with_suffix("") for path, x in places.items()}
    return {path: folder / f"{stem}.png" for path, stem in stems.items()}


def write(file: Path, labels: np.ndarray) -> None:
    """Its values are the class numbers, and a palette colours them."""
    has_palette = labels.max() < len(colours := class_colours())
    image = Image.fromarray(labels.astype(np.uint8 if has_palette else np.uint16))
    if has_palette:
        image.putpalette(colours.tobytes())
    workdir.write_picture(file, image)


# A CSV whose text a spreadsheet shows as it is, and never runs.


_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH = "|".join([*_MONTHS, "sept", *(month[:3] for month in _MONTHS)])  # the longest spelling first
_SHOWN_ALIKE = re.compile(r"0|[1-9][0-9]{0,10}")
# The possessive quantifiers never backtrack, so matching takes linear time.
_TAKEN_FOR_MORE = re.compile(
    rf"""\s*+(?:
        [=+\-@'\uff1d\uff0b\uff0d\uff20].*  # a formula, or what would pass for our own mark
        | \#.*  # an error value, such as N/A or DIV/0!, whose names depend on the language
        | (?=\D*+\d)(?:{_MONTH}|[ap]m|[\d\s.,:/%()$\u20ac\xa3+\-e])++  # a number, a date or a time
        | (?:true | false) \s*+
    )""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def as_csv(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> bytes:
    """Text is in quotes, so that no separator of another locale splits it."""
    writer = csv.writer(file := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(column, "")) for column in columns] for row in rows)
    text = file.getvalue()
    # Excel needs the mark to read anything beyond ASCII as UTF-8.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig", errors="backslashreplace")


def _as_text(cell: Any) -> Any:
    if not isinstance(cell, str) or _SHOWN_ALIKE.fullmatch(cell):
        return cell
    return f"'{cell}" if _TAKEN_FOR_MORE.fullmatch(cell) or cell.startswith(("\t", "\r")) else cell


# A finished model's answer for each photo in a folder, as a file.


_START_OF_PREDICTIONS = re.compile(
    rb'"path",".*","error"\r\n'
    rb'|{"path": ".*"(error|values|probability|probabilities|mask": ".*", "classes)": .*}\n'
)

_log = logging.getLogger(__name__)


def predict(
    folder: str | Path,
    config: ConfigDict | None = None,
    trust: Trust = NO_TRUST,
    *,
    inputs: Path,
    output: str | Path | None = None,
) -> Path:
    """Writes a line for each file, sorted by path, to standard output and to `output`: JSON Lines or a CSV.

    A file that cannot be decoded gets a line with "error" in place of an answer. Label maps go to a
    folder of PNGs beside `output`.
    """
    target = support.local_path(output) if output else support.local_path(folder) / "predictions.jsonl"
    if target.suffix.lower() not in (".jsonl", ".csv"):
        raise ValueError(f"Predictions go to a .jsonl or a .csv file, not {output}. Change --output.")
    if not _is_free_for_predictions(target):
        raise ValueError(
            f"{support.shown(target)} exists, and holds no earlier predictions. Choose another --output."
        )
    run = open_run(folder, config, trust, with_data=False)
    predictor, names = Predictor(run.task, run.model), _column_names(run.task)
    paths = predictor.frame.files_at(inputs)
    lines: list[dict[str, Any]] = [{"path": path} for path in paths]
    with predictor.frame.files(paths, skip_bad_files=True) as source:
        for row, fault in source.info.skipped.items():
            lines[row]["error"] = fault.removeprefix(f"{paths[row]}: ")
        kept, rows = [line for line in lines if "error" not in line], predictor.rows_for(len(source))
        if run.task.answers == "label_map":
            files = files_for(paths, inputs, target.with_name(f"{target.stem}_masks"))
            for row, line in enumerate(kept):
                write(file := files[line["path"]], labels := segmented(predictor, source[row]["image"]))
                classes = [names[label] if names else str(label) for label in np.unique(labels).tolist()]
                line |= {"mask": support.shown(file), "classes": classes}
        else:
            for places, answers in predictor.answers(predictor.frame.of_source(source, rows), rows):
                for place, answer in zip(places, answers, strict=True):
                    kept[place] |= _in_words(answer.ravel(), run.task.answers, names)
    text = "".join(json.dumps(to_json(line, finite=True)) + "\n" for line in lines)
    workdir.write(target, _as_table(lines, names) if target.suffix.lower() == ".csv" else text)
    if hosts.is_first():
        print(text, end="")
    _log.info("Wrote %d lines to %s", len(paths), support.shown(target))
    return target


def _is_free_for_predictions(file: Path) -> bool:
    """Returns whether a file is absent, is empty, or starts as one that `predict` wrote does."""
    start = (workdir.read(file) or b"").removeprefix(codecs.BOM_UTF8)
    return not start or bool(_START_OF_PREDICTIONS.match(start))


def _column_names(task: Task) -> list[str] | None:
    """A task that predicts values of its own must not have the data set's classes taken for their names."""
    label = task.data.info.fields.get("label")
    are_classes = task.answers == "values" and label is not None and label.shape in ((), (1,))
    return None if are_classes and type(task).class_names is Task.class_names else task.class_names


def _in_words(answer: np.ndarray, form: str, names: Sequence[str] | None) -> dict[str, Any]:
    if form == "values":
        return {"values": [float(str(value)) for value in answer]}  # with the digits of its own type
    names = names or [str(number) for number in range(len(answer))]
    chances = [round(chance, 6) for chance in answer.tolist()]
    if form == "class":
        label = int(answer.argmax())
        return {"label": label, "class": names[label], "probability": chances[label]}
    applying = np.flatnonzero(answer >= 0.5).tolist()
    return {"classes": [names[label] for label in applying], "probabilities": chances}


def _as_table(lines: list[dict[str, Any]], names: Sequence[str] | None) -> bytes:
    """A list of numbers gets a column for each, under its name if no other column has that."""
    rows = [dict(line) for line in lines]
    for row in rows:
        if "classes" in row:
            row["classes"] = "; ".join(map(str, row["classes"]))
        for key in row.keys() & {"values", "probabilities"}:
            numbers = row.pop(key)
            are_distinct = len(set(names or ()) - {*row, "error"}) == len(numbers)
            headings = names if names and are_distinct else [f"{key}[{n}]" for n in range(len(numbers))]
            row |= zip(headings, numbers, strict=True)
    answered = next(row for row in rows if "error" not in row)
    return as_csv(rows, [*answered, "error"])

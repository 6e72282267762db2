"""A finished model's answer for each photo in a folder, as a file."""

import codecs
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from input_pipeline import support
from train.finished import masks, spreadsheet
from train.finished.opening import open_run
from train.finished.predictor import Predictor
from train.json_values import to_json
from train.machines import hosts
from train.records import workdir
from train.tasks.base import Task
from train.user_code.trust import NO_TRUST, Trust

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
            files = masks.files_for(paths, inputs, target.with_name(f"{target.stem}_masks"))
            for row, line in enumerate(kept):
                masks.write(
                    file := files[line["path"]], labels := masks.segmented(predictor, source[row]["image"])
                )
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
    return spreadsheet.as_csv(rows, [*answered, "error"])

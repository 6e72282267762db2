"""Compares runs by their configs, scores and training curves.

```sh
python -m train.compare runs/a runs/b [--output=comparison.png]
```

The command prints a table of the config fields that differ, followed by the final scores. If runs name the
same data, weights or code but the content differs, the table shows their digests too. Each run is a row or a
column, whichever makes the table narrower.

It also draws the curves of all runs in one picture, with a panel for each metric. A run that is still
training shows its curves so far. The command needs no data, and runs none of the runs' code.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline import DataError, support
from train import workdir
from train.config import as_plain_text
from train.config_fields import FIELDS, fields_of, flatten, kind_of
from train.errors import RunError
from train.figures import draw_runs
from train.serialization import record_checksum
from train.user_code import TRAINED_CODE

_ABSENT = "-"
# The field that names what each digest is of. Any other digest is of the data set.
_NAMED_BY = {"the pretrained weights": "pretrained"} | {f"the code of {name}": name for name in TRAINED_CODE}
_MAX_DIGEST_LENGTH = 48  # In characters, with the count of examples before it.


class _Run(NamedTuple):
    """The contents of a workdir. `results` is empty if the run has not ended."""

    config: dict[str, Any]
    record: workdir.Record
    results: dict[str, Any]
    lines: list[dict[str, Any]]

    def digests(self) -> dict[str, str]:
        """Returns the digests of the data, of any pretrained weights and of the user's code."""
        inputs = {name: text[:_MAX_DIGEST_LENGTH] for name, text in self.record.get("inputs", {}).items()}
        code = self.record.get("code", {})
        return inputs | {
            f"the code of {k}": f"{record_checksum(v['checksums']):08x}" for k, v in code.items()
        }

    def scores(self) -> dict[str, str]:
        if not self.results:
            return {"step": f"{self.lines[-1]['step'] if self.lines else 0}, unfinished"}
        scores = {"step": str(self.results["step"])}
        if "stopped_by" in self.results:
            scores["stopped_by"] = self.results["stopped_by"]
        if "best" in self.results:
            scores["best step"] = str(self.results["best"]["step"])
        for split, metrics in self.results["eval"].items():
            for name, value in metrics.items():
                if value is None or isinstance(value, float):
                    scores[f"{split}/{name}"] = "not finite" if value is None else f"{value:#.4g}"
        return scores

    def curves(self) -> list[dict[str, Any]]:
        """Returns the logged metrics, and the final validation scores at the step of their weights."""
        final = self.results.get("eval", {}).get("validation", {})
        step = self.results.get("best", self.results).get("step")
        return [*self.lines, {"step": step, **{f"validation/{k}": v for k, v in final.items()}}]


def compare(folders: Sequence[str], output: str) -> str:
    """Draws the runs' curves into the PNG file `output`, and returns the text to print.

    Raises:
        RunError: If a folder neither is a workdir nor holds any.
        ValueError: If `output` does not end in .png.
    """
    if not output.lower().endswith(".png"):
        raise ValueError(f"--output is the picture's file, so it must end in .png, which {output} does not.")
    found = {path: run for folder in folders for path, run in _read_runs(folder).items()}
    runs = dict(zip(_short_names(list(found)), found.values(), strict=True))
    rows = [
        ["run", *runs],
        *_differences(list(runs.values())),
        *_rows([run.scores() for run in runs.values()]),
    ]
    table = min(
        _aligned(rows), _aligned(list(zip(*rows, strict=True))), key=lambda lines: max(map(len, lines))
    )
    picture = draw_runs({name: run.curves() for name, run in runs.items()})
    if picture:
        workdir.write_picture(support.as_path(output), picture)
    return "\n".join([*table, "", f"The curves are in {output}." if picture else "No run has a curve yet."])


def _differences(runs: list[_Run]) -> list[list[str]]:
    """Returns a row for each field that differs, and for each digest that differs under the same name."""
    configs = [{name: _cell(value) for name, value in flatten(run.config).items()} for run in runs]
    declared = [fields_of(kind_of(run.config)) for run in runs]
    rows = []
    for name, *cells in _rows(configs):
        # A field that a run's task does not have is not a difference.
        values = {
            x for x, fields in zip(cells, declared, strict=True) if name in fields or name not in FIELDS
        }
        if len(values) > 1:
            rows.append([name, *cells])
    for name, *cells in _rows([run.digests() for run in runs]):
        names = [config.get(_NAMED_BY.get(name, "dataset")) for config in configs]
        pairs = {pair for pair in zip(names, cells, strict=True) if pair[1] != _ABSENT}
        if len(pairs) > len(dict(pairs)):
            rows.append([name, *cells])
    return rows


def _rows(columns: Sequence[Mapping[str, str]]) -> list[list[str]]:
    """Returns each key that any run has, with every run's value."""
    keys = dict.fromkeys(key for column in columns for key in column)
    return [[_cell(key), *(column.get(key, _ABSENT) for column in columns)] for key in keys]


def _read_runs(folder: str) -> dict[str, _Run]:
    """Returns the run in a folder, or else the runs in its subfolders, by their paths."""
    path = support.as_path(folder)
    if workdir.is_workdir(path):
        return {str(path): _read_run(path)}
    subfolders = (path / name for name in workdir.names_in(path))
    runs = {str(each): _read_run(each) for each in subfolders if workdir.is_workdir(each)}
    if not runs:
        raise RunError(f"{folder} holds no run: give a workdir, or the folder that workdirs are in.")
    return runs


def _read_run(path: support.AnyPath) -> _Run:
    # A run that has only just started has nothing but its config.
    run = workdir.read_earlier_run(path) or workdir.EarlierRun(path, workdir.read_config(path), None, None)
    results, lines = run.results or {}, workdir.read_metrics(path) or []
    has_gone_on = any(line["step"] > results.get("step", 0) for line in lines)
    return _Run(run.config or {}, run.record or {}, {} if has_gone_on else results, lines)


def _short_names(paths: list[str]) -> list[str]:
    """Returns the paths without their common parent folders."""
    parts = [Path(path).parts for path in paths]
    while all(len(each) > 1 and each[0] == parts[0][0] for each in parts):
        parts = [each[1:] for each in parts]
    return [_cell(Path(*each).as_posix()) for each in parts]


def _cell(value: Any) -> str:
    """Returns a value as text, in which a line break or a terminal's control character is escaped."""
    if isinstance(value, str) and value and value.isprintable():
        return value
    return repr(tuple(value) if isinstance(value, list) else value)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def create_parser() -> argparse.ArgumentParser:
    """Returns the parser of the command's arguments."""
    parser = argparse.ArgumentParser(
        "python -m train.compare",
        description=as_plain_text(__doc__),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "folders",
        nargs="+",
        help="The workdirs to compare, as folders or `gs://` addresses. A folder of workdirs, such as "
        "`runs`, stands for all of them.",
    )
    parser.add_argument(
        "--output",
        default="comparison.png",
        help="The PNG file to draw the curves in. The default is `%(default)s`.",
    )
    return parser


def main() -> None:
    arguments = create_parser().parse_args()
    try:
        print(compare(arguments.folders, arguments.output))
    except (DataError, RunError, ValueError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()

"""The command `input-pipeline-train`: `python -m train.main`, for a folder whose own train.py hides that."""

import importlib
import runpy
import sys
from pathlib import Path


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parent))
    importlib.import_module("train")  # and with it input_pipeline, before a user's file can hide either
    sys.path[0] = str(Path.cwd())  # as `python -m` has it
    runpy.run_module("train.main", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()

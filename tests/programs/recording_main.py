"""train.main, with each process noting the ids that it trains on in the folder that is named first."""

import json
import runpy
import sys
from pathlib import Path

import jax

from input_pipeline import BatchIterator
from input_pipeline.loading.export import to_numpy

folder, advance = Path(sys.argv.pop(1)), BatchIterator.__next__


def recording(self):
    step, element = self.get_state()["step"], advance(self)
    if isinstance(element, tuple):  # raw, so for training
        folder.mkdir(exist_ok=True)
        with (folder / str(jax.process_index())).open("a") as file:
            print(json.dumps([step, to_numpy(element[0])["id"].tolist()]), file=file)
    return element


BatchIterator.__next__ = recording
runpy.run_module("train.main", run_name="__main__", alter_sys=True)

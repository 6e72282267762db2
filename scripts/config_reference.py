"""Writes docs/config.md from the declarations of the fields: python run.py scripts.config_reference"""

from pathlib import Path

from train import config as descriptions

_INTRODUCTION = """# Config fields

Set a field with a flag, as in `--config.optimizer.learning_rate=0.1`, or assign it in a config file. Write a
tuple in quotes: `--config.pixel_range='(0,4095)'`. `python -m train.main --config=configs/NAME.py --help`
lists one config's fields with their values, and [Training](training.md) says how they work together. Unless
its row says otherwise, a field cannot change when a run resumes. A machine setting may always change, and is
accepted even where it has no effect.

This page is generated from `train/config_fields.py`.

"""


def page() -> str:
    return _INTRODUCTION + descriptions.markdown_tables()


if __name__ == "__main__":
    (Path(__file__).resolve().parents[1] / "docs/config.md").write_text(page())

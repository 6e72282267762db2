"""Lists the packages to install. pyproject.toml has the rest of the build's settings.

models/ and configs/ go inside `train`, so that they hide no other project's folders of those names.
"""

import shutil

from setuptools import find_packages, setup

INSIDE_TRAIN = {"train.configs": "configs", "train.models": "models"}

shutil.rmtree("build/lib", ignore_errors=True)  # setuptools would also pack what an earlier build left there
setup(
    packages=[*find_packages(include=["input_pipeline*", "train*"]), *INSIDE_TRAIN],
    package_dir={"input_pipeline": "input_pipeline", "train": "train", **INSIDE_TRAIN},
)

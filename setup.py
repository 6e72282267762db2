"""Lists the packages to install, and compiles the C kernels. pyproject.toml has the other settings.

models/ and configs/ go inside `train`, so that they hide no other project's folders of those names.
"""

import os
import runpy
import shutil
import tempfile
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

INSIDE_TRAIN = {"train.configs": "configs", "train.models": "models"}
NATIVE = Path("input_pipeline/native")
BUILD = runpy.run_path(str(NATIVE / "build.py"))  # Importing it would need the package's dependencies.
TARGET = BUILD["BuildTarget"].here()


class BuildWithKernels(build_py):
    """Compiles the kernels into the package. For an editable install, that is the checkout itself."""

    def run(self) -> None:
        if not self.editable_mode:  # setuptools would also pack what an earlier build left there.
            shutil.rmtree(self.build_lib, ignore_errors=True)
        super().run()
        with tempfile.TemporaryDirectory() as cache:  # Zig's usual one is in a home, which may be read-only.
            os.environ["ZIG_GLOBAL_CACHE_DIR"] = os.environ["ZIG_LOCAL_CACHE_DIR"] = cache
            BUILD["compile_libraries"](NATIVE if self.editable_mode else self.build_lib / NATIVE, TARGET)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """Tags the wheel for one platform, but for every Python, because the kernels use none of its headers."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", TARGET.wheel_tag


setup(
    packages=[*find_packages(include=["input_pipeline*", "train*"]), *INSIDE_TRAIN],
    package_dir={"input_pipeline": "input_pipeline", "train": "train", **INSIDE_TRAIN},
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython},
)

"""Lists the packages to install, and compiles the C kernels. pyproject.toml has the other settings.

models/ and configs/ go inside `train`, so that they hide no other project's folders of those names.
"""

import runpy
import shutil
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

INSIDE_TRAIN = {"train.configs": "configs", "train.models": "models"}
NATIVE = Path("input_pipeline/native")


class BuildWithKernels(build_py):
    """Compiles the kernels into the package. For an editable install, that is the checkout itself."""

    def run(self) -> None:
        if not self.editable_mode:  # setuptools would also pack what an earlier build left there.
            shutil.rmtree(self.build_lib, ignore_errors=True)
        super().run()
        # Importing it would need the package's dependencies.
        build = runpy.run_path(str(NATIVE / "build.py"))
        folder = NATIVE if self.editable_mode else self.build_lib / NATIVE
        build["compile_libraries"](folder, build["Target"].here())


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """Tags the wheel for one platform, but for every Python, because the kernels use none of its headers."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[*find_packages(include=["input_pipeline*", "train*"]), *INSIDE_TRAIN],
    package_dir={"input_pipeline": "input_pipeline", "train": "train", **INSIDE_TRAIN},
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython},
)

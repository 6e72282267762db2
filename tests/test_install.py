"""An install adds two names, disturbs no other project, and works in any folder."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

import run
from tests.helpers import ROOT, write_files, write_idx
from tests.training import small_command


def test_tensorflow_is_an_extra_that_only_the_test_command_installs(tmp_path, monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = {"default": project["dependencies"], **project["optional-dependencies"]}
    with_it = {name for name, needs in groups.items() if any(x.startswith("tensorflow>") for x in needs)}
    assert with_it == {"tf", "dev", "bench"}
    installed = []
    monkeypatch.setattr(run, "ENVIRONMENT", tmp_path)
    monkeypatch.setattr(run.venv, "create", lambda *_, **__: None)
    monkeypatch.setattr(run, "pip_install", lambda *arguments: installed.append(arguments[-1]))
    for module in ("train.main", "train.main", "pytest", "train.main", "pytest"):
        run.install(module)
    assert installed == ["pip", str(ROOT), "pip", f"{ROOT}[dev]"]


@pytest.mark.slow
def test_an_install_adds_only_our_two_packages_and_trains_beside_another_projects_folders(tmp_path):
    copy, site, work = tmp_path / "checkout", tmp_path / "site", tmp_path / "work"
    shutil.copytree(
        ROOT,
        copy,
        ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__", "kernels-*"),
    )
    write_files(copy, {"build/lib/configs/__init__.py": b"# left by the build of an earlier release"})
    build = ["-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"]
    subprocess.run([sys.executable, *build], cwd=copy, check=True, capture_output=True)
    shutil.unpack_archive(next(copy.glob("dist/*-py3-none-*.whl")), site, "zip")
    assert not list(copy.glob("dist/*-any.whl"))
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "input_pipeline",
        "train",
    }

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        result = subprocess.run(
            [sys.executable, *arguments], cwd=work, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    write_files(work, {"configs/default.py": b"", "models/resnet.py": b""})
    imports = (
        "import configs.default as a, models.resnet as b, train.configs.mnist as c, train.models.resnet as d"
    )
    assert python("-c", f"{imports}; print(*(x.__file__ for x in (a, b, c, d)))") == [
        f"{work}/configs/default.py",
        f"{work}/models/resnet.py",
        f"{site}/train/configs/mnist.py",
        f"{site}/train/models/resnet.py",
    ]
    write_idx(tmp_path / "data/mnist")
    python(*small_command("cifar10:convnet", tmp_path / "data", "run", dataset="mnist"))
    assert json.loads((work / "run/results.json").read_text())["eval"]["test"]["count"] == 21

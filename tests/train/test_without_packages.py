"""A machine that lacks TensorFlow, and the packages for downloads, buckets and photos."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.forks import forked
from tests.helpers import python
from tests.photos import write_classes
from tests.training import CONFIGS, in_tensorboard, logged, small_command, write_all_data, write_weights

GENERATED = ["pathfinder", "pathx", "quickstart"]
FOR_PHOTOS = ["simplejpeg"]
OTHERS = ["cv2", "numba", "llvmlite", "ziglang", "gcsfs", "huggingface_hub", "google.cloud.storage"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_every_config_trains_and_tensorboard_reads_it(name, tmp_path):
    run, changes, without = tmp_path / "run", {}, [*FOR_PHOTOS, *OTHERS]
    if name == "imagenet":
        changes, without = {"dataset": write_classes(tmp_path / "photos"), "image_size": 32}, OTHERS
        changes["resnet.depth"] = 18
    without = OTHERS if name in ("segmentation", "siglip", "detection") else without
    if name == "transfer":
        write_weights(weights := tmp_path / "weights.safetensors")
        changes = {
            "pretrained": weights,
            "per_class": 2,
            "pipeline.resize_size": 40,
            "pipeline.crop_size": 32,
        }
    command = small_command(
        name, write_all_data(tmp_path / "data"), run, batch_size=2, log_every=1, **changes
    )
    result = forked(*command, without=without)
    assert result.returncode == 0, result.stderr
    results = json.loads((run / "results.json").read_text())
    assert results["generated"] == results["dataset"].startswith("generated") == (name in GENERATED)
    assert np.isfinite(results["eval"]["test"]["loss"])

    shown = in_tensorboard(run)
    assert shown["train/loss"] == ("scalars", {x["step"]: np.float32(x["train/loss"]) for x in logged(run)})
    files = set(run.glob("*.png")) - {run / "curves.png"}
    assert len(logged(run)) == 2 and files
    for file in files:
        kind, pictures = shown[file.stem]
        assert kind == "images"
        np.testing.assert_array_equal(Image.open(io.BytesIO(pictures[2][2])), Image.open(file).convert("RGB"))


@pytest.mark.parametrize(
    ("flag", "missing", "advice"),
    [
        ("--config.dataset=cifar100", "requests", "pip install requests"),
        ("--workdir=gs://bucket/run", "gcsfs", "pip install gcsfs"),
        ("--config.dataset=PHOTOS", "simplejpeg", "pip install simplejpeg"),
        ("--config.dataset=oxford_flowers102", "simplejpeg", "pip install tensorflow"),
        ("--config.dataset=fotos", "simplejpeg", "folder 'fotos'. Choose from"),
        ("--config.dataset=cifr10", "simplejpeg", "Did you mean 'cifar10'"),
    ],
)
def test_what_needs_a_package_says_which(tmp_path, flag, missing, advice):
    flag = flag.replace("PHOTOS", str(write_classes(tmp_path / "photos")))
    command = "-m", "train.main", "--config=configs/mnist.py", "--config.photos.skip_bad_files", flag
    result = forked(*command, cwd=tmp_path, without=[missing])
    assert result.returncode == 1 and advice in result.stderr.splitlines()[-1], result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_training_does_not_import_tensorflow_where_it_is_installed():
    program = """
import os, sys
del os.environ["EPATH_USE_TF"]
import train.run
assert not {"tensorflow", "keras"} & sys.modules.keys() and os.environ["EPATH_USE_TF"] == "0"
"""
    result = python("-c", program)
    assert result.returncode == 0, result.stderr

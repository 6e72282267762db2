"""The detector's score is COCO's, and its predictions are in their images' own pixels."""

import json

import jax
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import input_pipeline as ip
import train
from tests.boxes import CLASSES, painted_scenes, write_coco
from tests.training import small_config
from train import predict as predictions
from train.tasks.average_precision import coco_scores

pytestmark = pytest.mark.usefixtures("two_devices")


def true_boxes_as_predictions(batches):
    parts = []
    for batch in batches.as_numpy():
        boxes, labels = batches.original_boxes(batch["boxes"], batch["id"]), batch["box_labels"]
        parts.append(np.dstack([boxes, np.ones(labels.shape), labels])[batch["mask"]])
    return np.concatenate(parts)


def score_of_true_boxes(data, image_size):
    recipe = ip.recipes.detection({"train": data, "test": data}, image_size=image_size, batch_size=8)
    found = true_boxes_as_predictions(recipe.eval("test"))
    return coco_scores(data, found, recipe.info.class_names)["mean_average_precision"]


@pytest.mark.parametrize("store_size", [None, 50])
def test_true_boxes_score_one(store_size, tmp_path):
    data = ip.load(write_coco(tmp_path / "set", painted_scenes(10)), store_size=store_size)
    assert score_of_true_boxes(data, 40) == pytest.approx(1)


@pytest.mark.parametrize(("name", "split"), [("coco-sample", "train"), ("bccd", "train+validation+test")])
def test_real_true_boxes_score_one(name, split, real_data):
    assert score_of_true_boxes(ip.load(real_data / name, split), 256) == pytest.approx(1)


def test_crowds_and_difficult_objects_are_neither_missed_nor_false():
    boxes = [[[0, 0, 10, 10], [20, 20, 60, 60], [70, 0, 90, 10]], []]
    flags = {"box_crowd": [[0, 1, 0], []], "box_difficult": [[0, 0, 1], []]}
    source = ip.from_arrays({"image": np.zeros((2, 99, 99, 3), np.uint8), "boxes": boxes, **flags})
    found = np.array([[[25, 25, 35, 35, 0.9, 0], [0, 0, 10, 10, 0.5, 0]], [[0, 0, 9, 9, 0.7, -1]] * 2])
    assert coco_scores(source, found, ["a"])["mean_average_precision"] == pytest.approx(1)
    found[1, 0, 5] = 0  # An image with no object collects false positives.
    assert coco_scores(source, found, ["a"])["mean_average_precision"] == pytest.approx(0.5)
    found[1, 0, 5], found[0, 0, :4] = -1, [70, 0, 90, 10]
    assert coco_scores(source, found, ["a"])["mean_average_precision"] == pytest.approx(1)
    found[0, 0, :4] = [
        72,
        2,
        76,
        6,
    ]  # A small box is excused inside a crowd, but not inside a difficult object.
    assert coco_scores(source, found, ["a"])["mean_average_precision"] == pytest.approx(0.5)
    found[..., 5] = -1
    assert coco_scores(source, found, ["a"])["mean_average_precision"] == 0


@pytest.mark.slow
@pytest.mark.optimized
def test_a_run_learns_and_its_results_score_the_same_in_pycocotools(tmp_path):
    scenes = painted_scenes(90)
    root = write_coco(
        tmp_path / "set",
        scenes,
        lambda x: [y.update(id=n, iscrowd=0) for n, y in enumerate(x["annotations"], 1)],
    )
    changes = {
        "dataset": str(root),
        "num_steps": 400,
        "image_size": 64,
        "detector.widths": (16, 16, 24),
    }
    results = train.train_and_evaluate(small_config("detection", tmp_path, **changes), tmp_path / "run")
    score = results["eval"]["test"]["mean_average_precision"]
    assert score > 0.2 and results["eval"]["test"]["class_average_precision"].keys() == set(CLASSES)

    annotations = root / "annotations/instances_val2017.json"
    for _ in range(2):  # Earlier predictions may be replaced.
        file = predictions.predict(tmp_path / "run", inputs=annotations)
    truth = COCO(annotations)
    evaluation = COCOeval(truth, truth.loadRes(str(file)), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(score, abs=0.01)
    with pytest.raises(ValueError, match="holds no earlier predictions"):
        predictions.predict(tmp_path / "run", inputs=annotations, output=annotations)

    run, scene = train.load(tmp_path / "run"), scenes[2]
    from_file, skipped = run.predict([root / "val2017" / scene.file, annotations], skip_bad_files=True)
    [from_array] = run.predict(scene.image)
    np.testing.assert_allclose(from_array["boxes"], from_file["boxes"], atol=1e-3)
    assert skipped is None and json.loads(file.read_text())[0]["score"] == pytest.approx(
        from_file["scores"][0], abs=1e-4
    )

    exported = jax.export.deserialize(bytearray(run.export(tmp_path / "out/").read_bytes()))
    framing = ip.resize_with_pad(64, centered=False)
    image = ip.Loader(ip.from_arrays({"image": scene.image[None]}), 8, transform=framing)[0]["image"]
    best = np.asarray(exported.call(np.asarray(image)))[0, 0]
    np.testing.assert_allclose(best[:4] * 120 / 64, from_file["boxes"][0], atol=1)

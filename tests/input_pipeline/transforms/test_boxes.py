"""Boxes and keypoints follow their pixels through every step, on the host and under jit."""

import jax
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.schema import mirror_order
from input_pipeline.transforms.rng import Draws
from input_pipeline.transforms.state import Meaning
from tests.boxes import painted_scenes, write_voc

SCENES = painted_scenes(8, sizes=[(96, 96)])
NAMES = ["middle", "left_top", "right_top"]


def keypoints_of(boxes):
    """The middle of each box, and points just inside its top corners."""
    left, top, right, bottom = boxes.T
    points = [((left + right) / 2, (top + bottom) / 2), (left + 3, top + 3), (right - 3, top + 3)]
    return np.stack([np.stack([x, y, 0 * x + 2], axis=-1) for x, y in points], axis=1)


def fields_of(scenes):
    return {
        "boxes": [scene.boxes for scene in scenes],
        "box_labels": [scene.labels for scene in scenes],
        "keypoints": [keypoints_of(scene.boxes) for scene in scenes],
        "box_number": [np.arange(1, len(scene.labels) + 1) for scene in scenes],
    }


def arrays(**options):
    images = np.stack([scene.image for scene in SCENES])
    return ip.from_arrays({"image": images, **fields_of(SCENES)}, **{"keypoint_names": NAMES} | options)


def one_example(boxes, size=(100, 100)):
    return ip.from_arrays({"image": np.zeros((1, *size, 3), np.uint8), "boxes": [boxes]})


def drawn_chain(seed):
    generator = np.random.default_rng(seed)
    steps = [
        ip.random_flip(),
        ip.random_vertical_flip(),
        ip.random_crop(80, pad=8, pad_if_needed=True),
        ip.center_crop((70, 110), pad_if_needed=True),
        ip.resize((72, 120)),
        ip.random_resized_crop(90, scale=(0.3, 1)),
        ip.random_rotate(40),
        ip.chain(ip.resize(88), ip.random_quarter_turn()),
        ip.chain(ip.random_scale(0.7, 1.5), ip.random_flip(), ip.random_crop(96, pad_if_needed=True)),
        ip.resize_with_pad((80, 128)),
        ip.large_scale_jitter(96, scale=(0.6, 2)),
        ip.maybe(ip.random_rotate(20)),
    ]
    return ip.chain(*(steps[n] for n in (seed % len(steps), *generator.integers(len(steps), size=2))))


def assert_painted_inside(batch, *, is_tight):
    checked = 0
    for image, boxes, labels, points in zip(
        *(batch[k] for k in ("image", "boxes", "box_labels", "keypoints")), strict=True
    ):
        for box, label, own in zip(boxes, labels, points, strict=True):
            if label < 0:
                assert not box.any() and not own.any()
                continue
            assert 0 <= box[0] < box[2] <= image.shape[1] and 0 <= box[1] < box[3] <= image.shape[0]
            ys, xs = np.nonzero(image[..., 2 - label] > 160)
            if len(xs):
                slack = (np.array([xs.min(), ys.min(), xs.max(), ys.max()]) + 0.5 - box) * [1, 1, -1, -1]
                assert slack.min() > -0.25 and (slack.max() < 2.5 or not is_tight)
                checked += 1
            for x, y, _ in own[own[:, 2] > 0]:
                row, column = int(y), int(x)
                assert (
                    image[max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3, 2 - label].max() > 100
                )
    assert checked


def under_jit(loader, step):
    """The batch as JAX alone makes it."""
    raw, draws = ip.Loader(loader.source, loader.batch_size).raw(step)
    draws = Draws(draws.keys, (), Meaning.of_source(loader.source.info))
    return jax.device_get(jax.jit(loader.transform.__call__)(raw, draws))


def assert_same_boxes(first, second):
    names = [name for name in first if "box" in name or "keypoints" in name]
    assert names and first.keys() == second.keys()
    for name in names:
        np.testing.assert_allclose(first[name], second[name], atol=1e-3, strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_a_painted_rectangle_stays_inside_its_box_on_every_path(seed, tmp_path):
    transform = drawn_chain(seed)
    loader = ip.Loader(arrays(), 8, transform=transform)
    batch = jax.device_get(loader[1])
    assert_painted_inside(batch, is_tight="random_rotate" not in repr(transform))
    assert np.array_equal(batch["box_number"], np.where(batch["box_labels"] < 0, 0, [1, 2, 3]))
    assert_same_boxes(batch, under_jit(loader, 1))
    for scene in SCENES:
        (tmp_path / scene.file).write_bytes(scene.data)
    photos = ip.from_files(
        [tmp_path / x.file for x in SCENES], fields=fields_of(SCENES), keypoint_names=NAMES
    )
    assert_same_boxes(batch, jax.device_get(ip.Loader(photos, 8, transform=transform)[1]))


@pytest.mark.parametrize(
    "policy",
    [ip.trivial_augment(), ip.rand_augment(2, 20, "torchvision"), ip.maybe(ip.rand_augment(4))],
    ids=repr,
)
def test_policies_move_boxes_as_they_move_a_label_map(policy):
    masks = np.stack([scene.image for scene in SCENES]) == 255
    source = ip.from_arrays(
        {"image": np.uint8(masks), "mask_of": np.int32(masks), **fields_of(SCENES)},
        roles={"mask_of": "label_map"},
    )
    loader = ip.Loader(source, 32, transform=policy)
    batch = jax.device_get(loader[0])
    assert_painted_inside(batch | {"image": 255 * (batch["mask_of"] == 1)}, is_tight=False)
    assert not np.allclose(batch["boxes"], ip.Loader(source, 32)[0]["boxes"], atol=2)
    assert_same_boxes(batch, under_jit(loader, 0))


@pytest.mark.parametrize("are_photos", [False, True])
def test_each_view_has_its_own_boxes(are_photos, tmp_path):
    for scene in SCENES:
        (tmp_path / scene.file).write_bytes(scene.data)
    photos = ip.from_files(
        [tmp_path / x.file for x in SCENES], fields=fields_of(SCENES), keypoint_names=NAMES
    )
    views = ip.views(
        a=(ip.random_resized_crop(64, scale=(0.4, 1)), 2), b=(ip.chain(ip.resize(80), ip.random_rotate(9)), 1)
    )
    loader = ip.Loader(photos if are_photos else arrays(), 8, transform=ip.chain(views, ip.random_flip()))
    batch = jax.device_get(loader[0])
    assert "boxes" not in batch and batch["a/boxes"].shape == (8, 2, 3, 4)
    for name, number in (("a", 0), ("a", 1), ("b", 0)):
        own = {key: batch[f"{name}/{key}"][:, number] for key in ("boxes", "box_labels", "keypoints")}
        assert_painted_inside(own | {"image": batch[name][:, number]}, is_tight=name == "a")


def test_a_flip_swaps_left_and_right_and_two_flips_do_not():
    transform = ip.chain(ip.random_flip(), ip.random_vertical_flip())
    batch = jax.device_get(ip.Loader(arrays().select([0]), 32, transform=transform)[0])
    middle, left, right = np.moveaxis(batch["keypoints"][:, 0, :, :2], 1, 0)
    is_upside_down = left[:, 1] > middle[:, 1]
    assert np.array_equal(left[:, 0] > right[:, 0], is_upside_down) and 0 < is_upside_down.sum() < 32
    assert set(middle[:, 0]) == {(centre := SCENES[0].boxes[0, ::2].mean()), 96 - centre}
    with pytest.raises(ValueError, match="must swap left and right keypoints"):
        ip.Loader(arrays(keypoint_names=None), 8, transform=ip.random_flip())


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["nose", "left_eye", "right_eye"], (0, 2, 1)),
        (["RWrist", "eyeL", "LWrist", "eyeR"], (2, 3, 0, 1)),
        (["Left Ear", "tail", "right-ear"], (2, 1, 0)),
        (["middle of head", "middle of tail"], (0, 1)),
        (["nose", "lwrist", "tl", "rwrist", "tr"], (0, 3, 4, 1, 2)),
        (["Auge_links", "Auge_rechts"], None),
        (["kp1", "kp2"], None),
        (["left_eye", "nose"], None),
    ],
)
def test_keypoints_are_paired_by_their_names(names, order):
    assert mirror_order(names) == order


def test_a_box_is_clipped_and_dropped_when_too_little_is_left():
    boxes = [
        [20, 20, 40, 40],
        [0, 40, 26, 60],
        [24.5, 30, 25.5, 40],
        [0, 0, 10, 10],
        [30, 30, 30.5, 30.5],
        [0, 0, 100, 100],
    ]
    batch = ip.Loader(one_example(boxes), 8, transform=ip.center_crop(50))[0]
    assert batch["box_labels"][0].tolist() == [0, -1, -1, -1, 0, 0]
    assert batch["boxes"][0].tolist() == [[0, 0, 15, 15], *[[0] * 4] * 3, [5, 5, 5.5, 5.5], [0, 0, 50, 50]]
    assert ip.Loader(one_example(boxes), 8, transform=ip.center_crop(10))[0]["box_labels"][0, -1] == 0


def test_no_box_is_cut_off_and_padding_rows_have_none():
    many = np.arange(300)[:, None] / 10 + [2, 2, 9, 9]
    source = ip.from_arrays({"image": np.zeros((3, 50, 50, 3), np.uint8), "boxes": [many[:1], many, []]})
    batch = next(iter(ip.eval_batches(source, 8, transform=ip.resize(20))))
    assert (batch["box_labels"] >= 0).sum(axis=1).tolist() == [1, 300, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("centered", "top"), [(True, 10), (False, 0)])
def test_resize_with_pad(centered, top):
    source = ip.from_arrays({"image": np.full((1, 50, 100, 3), 200, np.uint8), "boxes": [[[0, 0, 100, 50]]]})
    batch = ip.Loader(source, 8, transform=ip.resize_with_pad(40, centered=centered))[0]
    assert batch["boxes"][0].tolist() == [[0, top, 40, top + 20]]
    assert batch["image"][0, :, 7, 0].tolist() == [0] * top + [200] * 20 + [0] * (20 - top)


def test_large_scale_jitter_scales_evenly_and_pads_below_and_to_the_right():
    boxes = [[0, 0, 200, 100], [98, 48, 102, 52]]
    batch = jax.device_get(
        ip.Loader(one_example(boxes, (100, 200)), 512, transform=ip.large_scale_jitter(100))[0]
    )
    whole, middle = batch["boxes"].swapaxes(0, 1)
    factors = whole[:, 3] / 50
    assert not whole[:, :2].any() and abs(factors.mean() - 1.05) < 0.06
    assert factors.min() < 0.15 and factors.max() > 1.95 and np.ptp(middle[factors > 1.8, 0]) > 60


def test_true_boxes_map_back_from_the_evaluation_chain(tmp_path):
    source = ip.load(write_voc(tmp_path / "set", painted_scenes(12)))
    for transform in (ip.resize_with_pad(40), ip.chain(ip.random_flip(), ip.resize(33), ip.normalize())):
        batches = ip.eval_batches(ip.concat(source, source.select([0, 1, 2])), 8, transform=transform)
        for batch in batches.as_numpy():
            boxes = batches.original_boxes(batch["boxes"], batch["id"])
            for row in np.flatnonzero(batch["mask"]):
                expected = batches.source[batch["id"][row]]["boxes"]
                np.testing.assert_allclose(boxes[row][batch["box_labels"][row] >= 0], expected, atol=1e-3)
    for step in (ip.trivial_augment(), ip.map_numpy(lambda example, _: example)):
        with pytest.raises(ValueError, match=r"cannot be mapped back through (trivial_augment|map_numpy)"):
            ip.eval_batches(arrays(), 8, transform=step).original_boxes(np.zeros((1, 1, 4)), [0])


def test_on_the_device_and_after_a_function():
    loader = ip.Loader(arrays(), 8, transform=drawn_chain(10))
    assert_same_boxes(jax.device_get(loader[3]), jax.device_get(loader.on_device().batch(3)))
    transform = ip.chain(ip.map_numpy(lambda example, _: example), loader.transform)
    assert_same_boxes(
        jax.device_get(loader[3]), jax.device_get(ip.Loader(arrays(), 8, transform=transform)[3])
    )


def test_steps_that_would_leave_boxes_wrong_are_refused():
    source = arrays().with_columns(label=np.arange(8))
    with pytest.raises(ValueError, match="'boxes' would no longer match"):
        ip.Loader(source, 8, transform=ip.chain(ip.one_hot(8), ip.mixup(1.0)))
    fewer = ip.map_examples(lambda example, _: example | {"boxes": example["boxes"][:1]})
    with pytest.raises(ValueError, match="mark an unused slot"):
        ip.Loader(source, 8, transform=ip.chain(fewer, ip.random_flip()))

"""Geometric steps compose into warps, which every field with a spatial kind follows in the same way."""

import jax
import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from input_pipeline.native.binding import Filter
from input_pipeline.transforms.base import GeometricStep, geometry_of, links_of
from input_pipeline.transforms.rng import Rng, blank_keys
from tests.helpers import ONE_DEVICE, random_images, small_source, transformed, write_files
from tests.photos import encoded, scene

ON_THE_HOST = ip.map_numpy(lambda example, _: example)
BOTH_PLACES = pytest.mark.parametrize("last", [ip.chain(), ON_THE_HOST], ids=["jit", "host"])


def first_batch(source, *steps):
    return jax.device_get(ip.Loader(source, 8, transform=ip.chain(*steps), shuffle=False)[0])


@pytest.mark.parametrize(
    ("steps", "count"),
    [
        (
            [
                ip.random_flip(),
                ip.random_crop(30),
                ip.resize(20),
                ip.random_crop(16, pad=2),
                ip.random_flip(),
            ],
            1,
        ),
        ([ip.random_crop(30), ip.random_flip(), ip.random_rotate(20), ip.center_crop(16)], 1),
        ([ip.random_crop(30, pad=2), ip.resize(20)], 2),
        ([ip.resize(20), ip.random_rotate(20), ip.random_flip()], 2),
    ],
)
def test_a_new_warp_starts_only_where_composing_would_change_the_result(steps, count):
    assert len(geometry_of(links_of(ip.chain(*steps)), 40, 50, blank_keys()).warps) == count


@BOTH_PLACES
def test_shrinking_keeps_thin_lines_unless_antialiasing_is_turned_off(last):
    images = np.zeros((8, 64, 64, 3), np.uint8)
    images[:, :, ::4] = 200
    source = ip.from_arrays({"image": images})
    whole = {"scale": (1, 1), "ratio": (1, 1)}
    for step in (
        ip.resize(16),
        ip.random_resized_crop(16, **whole),
        ip.chain(ip.random_scale(0.25, 0.25), ip.center_crop(16)),
    ):
        assert first_batch(source, step, last)["image"].mean() == pytest.approx(50, abs=2)
    assert not first_batch(source, ip.resize(16, antialias=False), last)["image"].any()


def test_resizing_gives_the_same_bytes_on_every_processor():
    """The kernels count in integers, and need no library whose rounding depends on the processor."""
    row = np.array([0, 37, 255, 101, 14, 250, 3], np.uint8)
    images = np.broadcast_to(row[:, None], (1, 5, 7, 3))
    found = [
        transformed(ip.resize((5, 4), antialias=x), images)["image"][0, 2, :, 0].tolist()
        for x in (False, True)
    ]
    pillows = Image.fromarray(row[None]).resize((4, 1), Image.Resampling.BILINEAR)
    assert found == [[14, 236, 25, 96], np.asarray(pillows)[0].tolist()]


@pytest.mark.parametrize("sharding", [None, ONE_DEVICE])
def test_a_rotation_is_pillows(sharding):
    image, step = scene(40, 52), ip.random_rotate(170)
    loader = ip.Loader(ip.from_arrays({"image": image[None]}), 8, transform=step, sharding=sharding)
    drawn = Rng(np.asarray(loader.raw(0)[1].keys), "random_rotate/0").integers("edit", 1024, (1,))
    for found, angle in zip(
        np.asarray(loader[0]["image"]), np.linspace(-170, 170, 1024)[drawn[:, 0]], strict=True
    ):
        wanted = np.asarray(Image.fromarray(image).rotate(angle, Image.Resampling.BILINEAR), int)
        assert (np.abs(found - wanted) <= 1).mean() > 0.999


class random_upside_down(GeometricStep):
    """No executor has heard of this step."""

    def move(self, geometry, rng):
        return geometry.flipped(down=rng.integers("flip", 2) == 1)


class stray_crop(GeometricStep):
    def move(self, geometry, rng):
        return geometry.cropped(rng.integers("top", 9) - 4, 5, (6, 6))


class stray_box(GeometricStep):
    def move(self, geometry, rng):
        return geometry.resized((6, 6), Filter.BILINEAR, (rng.integers("top", 30) - 9, 5, 4, 99))


@pytest.mark.parametrize("step", [random_upside_down(), stray_crop(), stray_box()], ids=repr)
def test_a_new_geometric_step_works_under_jit_on_the_host_and_on_photos(tmp_path, step):
    images = random_images(8, (9, 11, 3))
    write_files(tmp_path, {f"{n}.png": encoded(image, "PNG") for n, image in enumerate(images)})
    arrays, photos = ip.from_arrays({"image": images}), ip.from_files(sorted(tmp_path.glob("*.png")))
    wanted = first_batch(arrays, step)["image"].astype(int)
    assert wanted.shape != images.shape or (wanted != images).any()
    for batch in (first_batch(arrays, step, ON_THE_HOST), first_batch(photos, step)):
        np.testing.assert_allclose(batch["image"], wanted, atol=1)


def enlarged(images, multiple):
    return images.repeat(multiple, axis=1).repeat(multiple, axis=2)


@pytest.mark.parametrize("form", ["jit", "host", "photos"])
def test_a_field_at_a_whole_multiple_of_the_size_follows_the_same_geometry(form):
    images = random_images(8, (10, 12, 3))
    fields = {
        "image": images,
        "target": enlarged(images, 3),
        "segmentation": enlarged(images[..., 0] // 2, 2),
    }
    roles = {"target": "image", "segmentation": "label_map"}
    source = ip.from_arrays(fields, roles=roles)
    if form == "photos":
        source = ip.as_source(list(source), roles=roles, mixed_sizes=True)
    steps = ip.random_flip(), ip.random_crop(8, pad=1), ip.random_quarter_turn(), ip.random_vertical_flip()
    if form == "jit":
        batch = jax.device_get(jax.jit(ip.chain(*steps))(*ip.Loader(source, 8).raw(0)))
    else:
        batch = first_batch(source, *steps)
    np.testing.assert_array_equal(batch["target"], enlarged(batch["image"], 3))
    red = batch["image"][..., 0]
    np.testing.assert_array_equal(batch["segmentation"], enlarged(np.where(red, red // 2, 255), 2))


@BOTH_PLACES
def test_normalize_scales_a_paired_image_but_not_a_depth_map(last):
    images = random_images(8)
    fields = {"image": images, "target": images, "depth": images[..., 0].astype(np.float32)}
    unclear = ip.from_arrays(fields, roles={"target": "image", "depth": "image"})
    with pytest.raises(ValueError, match=r"'depth' is neither uint8.*'value_map'"):
        first_batch(unclear, ip.normalize(), last)
    assert ip.support.declare_tensors(unclear).info.roles["depth"] == "value_map"
    source = ip.from_arrays(fields, roles={"target": "image", "depth": "value_map"})
    batch = first_batch(source, ip.random_flip(), ip.normalize(mean=0, std=1), last)
    np.testing.assert_array_equal(batch["target"], batch["image"])
    np.testing.assert_allclose(batch["depth"][..., 0], 255 * batch["image"][..., 0], atol=1e-3)


@pytest.mark.parametrize("wrap", [ip.map_examples, ip.map_numpy])
def test_a_function_that_scales_a_paired_image_before_normalize_is_refused(wrap):
    source = ip.from_arrays(
        {"image": random_images(8), "target": random_images(8)}, roles={"target": "image"}
    )
    with pytest.raises(ValueError, match="also scales paired images"):
        first_batch(
            source, wrap(lambda example, _: {**example, "target": example["target"] / 255}), ip.normalize()
        )


SPATIAL_FIELDS = {
    "segmentation": (8, 8),
    "anything": (16, 16, 2),
    "planes": (2, 8, 8),
    "flow": (12, 12, 2),
    "depth_map": (5, 3),
    "bbox": (4,),
    "faceLandmarks": (5, 2),
    "objects/boxes": (3, 4),
    "x_min": (),
}


@pytest.mark.parametrize(
    "step", [ip.random_flip(), ip.maybe(ip.random_rotate(9)), ip.rand_augment()], ids=repr
)
@pytest.mark.parametrize("name", SPATIAL_FIELDS)
def test_a_field_that_looks_spatial_needs_a_role_before_the_image_moves(name, step):
    fields = {"image": random_images(8), name: np.ones((8, *SPATIAL_FIELDS[name]), np.int32)}
    with pytest.raises(ValueError, match=f"roles={{'{name}'"):
        ip.Loader(ip.from_arrays(fields), 8, transform=step)
    ip.Loader(ip.from_arrays(fields), 8, transform=ip.solarize())
    ip.Loader(ip.from_arrays(fields, roles={name: "tensor"}), 8, transform=step)


def test_fields_that_only_resemble_spatial_ones_are_not_refused():
    shapes = {"landmark_id": (), "inbox": (4,), "attention_mask": (12,), "embedding": (3, 5), "max_x": ()}
    fields = {name: np.ones((8, *shape), np.int32) for name, shape in shapes.items()}
    assert (
        first_batch(ip.from_arrays({"image": random_images(8), **fields}), ip.random_flip()).keys()
        > fields.keys()
    )


@pytest.mark.parametrize("wrap", [ip.map_examples, ip.map_numpy])
def test_a_function_gives_a_role_to_the_field_that_it_adds(wrap):
    def copy(example, _):
        return {**example, "copy": example["image"]}

    with pytest.raises(ValueError, match="would move 'image' but not 'copy'"):
        first_batch(small_source(), wrap(copy), ip.random_flip())
    batch = first_batch(small_source(), wrap(copy, roles={"copy": "image"}), ip.random_flip(), ip.normalize())
    np.testing.assert_array_equal(batch["copy"], batch["image"])


@pytest.mark.parametrize("form", ["arrays", "object", "store", "npz"])
def test_a_value_map_of_the_images_dtype_moves_and_is_never_scaled(form, tmp_path):
    images = random_images(8).astype(np.uint16)
    fields, roles = {"image": images, "depth": images[..., 0]}, {"depth": "value_map"}
    options = {"roles": roles, "pixel_range": (0, 1000)}
    source = ip.from_arrays(fields, **options)
    if form == "object":
        source = ip.as_source([{"image": x, "depth": x[..., 0]} for x in images], **options)
    elif form == "store":
        source.save(tmp_path / "saved")
        source = ip.load(tmp_path / "saved")
    elif form == "npz":
        np.savez(tmp_path / "set.npz", **fields)
        source = ip.load(tmp_path / "set.npz", image="image", **options)
    batch = first_batch(source, ip.random_resized_crop(5), ip.random_flip(), ip.normalize(mean=0, std=1))
    np.testing.assert_allclose(batch["depth"], 1000 * batch["image"][..., :1], atol=1e-3)


@pytest.mark.parametrize("form", ["files", "object", "folder", "table"])
def test_a_value_map_is_refused_beside_photos(form, tmp_path):
    photo, roles = encoded(scene(9, 9), "PNG"), {"depth": "value_map"}
    table = b"image,depth\nrgb/a.png,depth/a.png\n"
    write_files(tmp_path, {"set/rgb/a.png": photo, "set/depth/a.png": photo})
    files = {"image": "rgb/{name}.png", "depth": "depth/{name}.png"}
    paths = [tmp_path / "set/rgb/a.png"]
    with pytest.raises(ValueError, match="cannot be a value_map"):
        if form == "files":
            ip.from_files(paths, fields={"depth": paths}, roles=roles)
        elif form == "object":
            ip.as_source([{"image": photo, "depth": np.ones((9, 9))}], mixed_sizes=True, roles=roles)
        elif form == "folder":
            ip.load(tmp_path / "set", files=files, roles=roles)
        else:
            write_files(tmp_path, {"set/a.csv": table})
            ip.load(tmp_path / "set/a.csv", roles=roles, label="")


@pytest.mark.parametrize("wrap", [ip.map_examples, ip.map_numpy])
def test_normalize_scales_the_paired_images_that_a_function_adds_whatever_their_dtype(wrap):
    def degrade(example, _):
        image = example["image"]
        return {"image": image * np.float32(1), "clean": image, "red": image[..., 0] * np.float32(1)}

    step = wrap(degrade, roles={"clean": "image", "red": "image"})
    batch = first_batch(small_source(), step, ip.resize(5, method="nearest"), ip.normalize())
    np.testing.assert_array_equal(batch["clean"], batch["image"])
    np.testing.assert_array_equal(batch["red"], batch["image"][..., :1])


@pytest.mark.parametrize("dtype", [bool, np.int8])
@pytest.mark.parametrize("step", [ip.random_crop(8, pad=2), ip.random_rotate(9), ip.rand_augment()], ids=repr)
def test_a_label_map_with_no_room_for_255_is_refused_where_it_gets_gaps(dtype, step):
    def threshold(example, _):
        return {**example, "bright": (example["image"][..., 0] > 127).astype(dtype)}

    adding = ip.map_numpy(threshold, roles={"bright": "label_map"})
    batch = first_batch(small_source(), adding, ip.random_flip(), ip.resize(5, method="nearest"))
    np.testing.assert_array_equal(batch["bright"], batch["image"][..., 0] > 127)
    with pytest.raises(ValueError, match="cannot hold the 255"):
        first_batch(small_source(), ip.map_examples(threshold, roles={"bright": "label_map"}), step)


def test_a_field_that_a_function_makes_from_whole_photos_needs_a_role(tmp_path):
    write_files(tmp_path, {"a.png": encoded(scene(20, 30), "PNG")})
    edge = ip.map_numpy(lambda example, _: {**example, "edge": example["image"][..., 0]})
    with pytest.raises(ValueError, match="would move 'image' but not 'edge'"):
        first_batch(ip.from_files([tmp_path / "a.png"]), edge, ip.random_resized_crop(8))


def test_a_function_may_make_photos_square_for_a_quarter_turn(tmp_path):
    write_files(tmp_path, {"a.png": encoded(image := scene(20, 30), "PNG")})
    square = ip.map_numpy(lambda example, _: {"image": example["image"][:8, :8]})
    batch = first_batch(ip.from_files([tmp_path / "a.png"]), square, ip.random_quarter_turn())
    assert all(any((x == np.rot90(image[:8, :8], k)).all() for k in range(4)) for x in batch["image"])


@pytest.mark.parametrize("sharding", [None, ONE_DEVICE])
def test_padding_rows_of_boolean_or_unsigned_labels_have_no_class(sharding):
    source = ip.from_arrays({"image": random_images(3), "label": np.array([True, False, True])})
    narrow = ip.map_examples(lambda example, _: {**example, "label": example["label"].astype(np.uint8)})
    for steps in ([], [narrow, ip.map_batch(lambda batch, _: batch), ON_THE_HOST]):
        transform = ip.chain(*steps, ip.one_hot(2))
        (batch,) = ip.eval_batches(source, 8, transform=transform, sharding=sharding)
        assert batch["label"].tolist() == [[0, 1], [1, 0], [0, 1]] + [[0, 0]] * 5


@pytest.mark.parametrize("sharding", [None, ONE_DEVICE])
def test_padding_rows_belong_to_no_class(sharding):
    fields = {
        "label": np.ones(5, np.uint8),
        "coarse_label": np.ones((5, 1), int),
        "map": np.ones((5, 8, 8), int),
    }
    source = ip.from_arrays({"image": random_images(5), **fields}, roles={"map": "label_map"})
    (batch,) = ip.eval_batches(source, 8, transform=ip.center_crop(4), sharding=sharding).as_numpy()
    assert [np.unique(batch[name][5:]).tolist() for name in fields] == [[-1], [-1], [255]]

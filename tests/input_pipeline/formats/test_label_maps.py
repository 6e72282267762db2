"""Label maps load by name, move with their images, and are never blended."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.__main__ import main
from tests.helpers import ONE_DEVICE, assert_same, random_images, write_files
from tests.photos import blocks, encoded, with_palette, write_masks

ROLES = {"segmentation": "label_map", "twin": "image"}
CHAINS = [
    ip.chain(ip.random_scale(0.5, 2), ip.random_flip(), ip.random_crop(48, pad_if_needed=True)),
    ip.chain(ip.random_resized_crop(48, method="bicubic"), ip.random_vertical_flip(), ip.random_rotate(40)),
    ip.chain(ip.random_crop(40, pad=6), ip.random_quarter_turn(), ip.maybe(ip.random_flip())),
]


def source_of(form, folder):
    images, maps = map(np.stack, zip(*(blocks(seed=n) for n in range(8)), strict=True))
    fields = {"segmentation": maps, "twin": images}
    if form == "object":
        examples = [{"image": x, "segmentation": y, "twin": x} for x, y in zip(images, maps, strict=True)]
        return ip.as_source(examples, mixed_sizes=True, roles=ROLES)
    if form == "files":
        for n, (image, labels) in enumerate(zip(images, maps, strict=True)):
            write_files(folder, {f"{n}.jpg": encoded(image, subsampling=0), f"{n}.png": with_palette(labels)})
        paths, masks = sorted(folder.glob("*.jpg")), sorted(folder.glob("*.png"))
        return ip.from_files(paths, fields={"segmentation": masks, "twin": paths}, roles=ROLES)
    if form == "floats":
        fields |= {"image": images.astype(np.float32), "twin": images.astype(np.float32)}
    return ip.from_arrays({"image": images, **fields}, roles=ROLES)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["arrays", "floats", "files", "object"])
@pytest.mark.parametrize("transform", CHAINS, ids=["scale", "rotate", "turn"])
def test_partners_follow_every_move(form, transform, tmp_path):
    loader = ip.Loader(source_of(form, tmp_path), 8, transform=transform, sharding=ONE_DEVICE)
    batch = jax.device_get(loader[2])
    labels, red = batch["segmentation"], batch["image"][..., 0].astype(float)
    assert set(np.unique(labels)) == {0, 1, 2, 255} and labels.dtype.kind in "iu"
    assert (np.abs(red - np.where(labels == 255, 0, 40 + 80 * labels.astype(int))) < 39).mean() > 0.96
    np.testing.assert_array_equal(batch["twin"], batch["image"])


def test_photos_and_arrays_give_the_same_label_maps_and_a_saved_store_keeps_their_roles(tmp_path):
    wanted = ip.Loader(source_of("arrays", tmp_path), 8, transform=CHAINS[0])[1]["segmentation"]
    for form in ("arrays", "files"):
        source_of(form, tmp_path).save(tmp_path / form)
        found = ip.Loader(ip.load(tmp_path / form), 8, transform=CHAINS[0])[1]["segmentation"]
        np.testing.assert_array_equal(found, wanted)


def test_colours_leave_partners_alone_and_a_policys_moves_do_not(tmp_path):
    source = source_of("arrays", tmp_path)
    plain, colours = (
        ip.Loader(source, 8)[0],
        ip.chain(ip.color_jitter(hue=0.3), ip.solarize(), ip.gaussian_blur()),
    )
    batch = ip.Loader(source, 8, transform=colours)[0]
    assert_same(batch | {"image": plain["image"]}, plain)
    batch = jax.device_get(ip.Loader(source, 64, transform=ip.rand_augment(space="torchvision"))[0])
    labels = batch["segmentation"].astype(int)
    np.testing.assert_array_equal(batch["twin"][..., 0], np.where(labels == 255, 0, 40 + 80 * labels))
    assert (labels == 255).any() and (batch["twin"] != batch["image"]).any()


def test_each_view_has_its_own_label_map(tmp_path):
    steps = ip.views(crop=(ip.random_crop(20), 2))
    batch = ip.Loader(source_of("files", tmp_path), 8, transform=steps)[0]
    assert (np.abs(batch["crop"][..., 0] - 40.0 - 80 * batch["crop/segmentation"]) < 20).all()


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/train/{}.jpg", "masks/train/{}.png"),
        ("train/Images/{}.JPG", "train/Labels/{}_mask.PNG"),
        ("set/JPEGImages/a/{}.jpg", "set/SegmentationClass/a/{}.png"),
    ],
)
def test_folders_match_by_name(tmp_path, image, mask):
    for n in range(4):
        pixels, labels = blocks(30 + n, seed=n)
        write_files(
            tmp_path / "data", {image.format(n): encoded(pixels), mask.format(n): with_palette(labels)}
        )
    source = ip.load(tmp_path / "data")
    for example in map(source.__getitem__, range(4)):
        height = len(example["image"])
        np.testing.assert_array_equal(example["segmentation"], blocks(height, seed=height - 30)[1])


def test_an_image_never_gets_the_mask_of_its_namesake(tmp_path):
    image, labels = blocks()
    files = {f"images/batch{each}/1.jpg": encoded(image) for each in "012"}
    write_files(tmp_path / "data", files | {f"masks/batch{x}/1_mask.png": with_palette(labels) for x in "01"})
    with pytest.raises(ip.DataError, match=r"batch2/1\.jpg: it has no mask"):
        ip.load(tmp_path / "data")
    assert len(ip.load(tmp_path / "data", skip_bad_files=True)) == 2


def test_a_table_names_masks_in_a_column(tmp_path):
    folder = write_masks(tmp_path / "data", 3, ["train"])
    rows = "".join(f"images/train/{n}.jpg;masks/train/{n}.png\n" for n in range(3))
    (folder / "list.csv").write_text(f"photo;mask\n{rows}")
    source = ip.load(folder / "list.csv", roles={"mask": "label_map"})
    np.testing.assert_array_equal(source[1]["segmentation"], blocks(48, 44, seed=16)[1])


def test_every_bad_mask_is_named_or_left_out(tmp_path):
    folder = write_masks(tmp_path / "data", splits=["train"])
    (folder / "masks/train/0.png").unlink()
    image, labels = blocks()
    bad = {"1.png": with_palette(labels), "2.png": encoded(image, "PNG"), "4.png": encoded(labels)}
    write_files(folder / "masks/train", bad)
    with pytest.raises(ip.DataError) as caught:
        ip.load(folder)
    for message in (
        "0.jpg: it has no mask",
        "1.png: it is 40 x 56",
        "2.png: it holds colours",
        "4.png: it is a JPEG",
    ):
        assert message in str(caught.value)
    assert len(ip.load(folder, skip_bad_files=True)) == 2


def test_a_changed_mask_is_noticed_and_black_and_white_means_two_classes(tmp_path):
    folder = write_masks(tmp_path / "data", 1, ["train"])
    before = ip.load(folder)[0]["segmentation"]
    write_files(folder, {"masks/train/0.png": encoded(np.uint8(255 * (before == 2)), "PNG")})
    np.testing.assert_array_equal(ip.load(folder)[0]["segmentation"], before == 2)


@pytest.mark.slow
def test_a_policy_leaves_zeros_in_a_depth_maps_gaps_and_warns_of_blanking_small_images(caplog):
    arrays = {"image": np.zeros((8, 9, 9, 3), np.uint8), "depth": np.full((8, 9, 9), 2.5, np.float32)}
    source, policy = ip.from_arrays(arrays, roles={"depth": "image"}), ip.rand_augment(space="big_vision")
    assert set(np.unique(ip.Loader(source, 16, transform=policy)[0]["depth"])) == {0, 2.5}
    assert "blanks these images" in caplog.text


def test_the_recipe_evaluates_every_pixel_once(tmp_path):
    folder = write_masks(tmp_path / "data")
    data = ip.recipes.segmentation(folder, crop_size=32, batch_size=8)
    maps = np.concatenate([x["segmentation"][x["mask"]] for x in data.eval("train").as_numpy()])
    assert maps.shape == (6, 48, 56) and data.train[0]["segmentation"].shape == (8, 32, 32)
    assert np.bincount(maps[maps != 255]).tolist() == data.pixel_counts.tolist()
    assert data.pixel_counts.sum() == 3 * (40 * 56 + 48 * 44) and data.info.num_classes == 3
    shutil.rmtree(folder / "masks")
    with pytest.raises(ValueError, match="needs label maps"):
        ip.recipes.segmentation(folder)


@pytest.mark.parametrize(
    ("labels", "role", "message"),
    [
        (np.zeros((2, 4, 5), int), "label_map", "as high and as wide"),
        (np.zeros((2, 4, 4)), "label_map", "astype"),
        (np.zeros((2, 4, 4), int), "labelmap", "Did you mean 'label_map'"),
    ],
)
def test_a_field_that_cannot_move_is_refused(labels, role, message):
    with pytest.raises(ValueError, match=message):
        ip.from_arrays({"image": np.zeros((2, 4, 4, 3), np.uint8), "map": labels}, roles={"map": role})


def write_boxes(form, folder):
    """Writes four examples with a column "bbox", and returns their path."""
    images, boxes = random_images(4), np.arange(16, dtype=np.float32).reshape(4, 4)
    folder.mkdir()
    if form == "npz":
        np.savez(folder / "data.npz", images=images, labels=[0, 1, 0, 1], bbox=boxes)
        return folder / "data.npz"
    if form == "npy":
        for name, array in {"images": images, "labels": [0, 1, 0, 1], "bbox": boxes}.items():
            np.save(folder / f"{name}.npy", array)
        return folder
    write_files(folder, {f"{n}.jpg": encoded(blocks(seed=n)[0]) for n in range(4)})
    rows = [{"file_name": f"{n}.jpg", "label": n % 2, "bbox": boxes[n].tolist()} for n in range(4)]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.mark.parametrize("form", ["npz", "npy", "jsonl"])
def test_a_tensor_role_changes_no_store_and_is_saved(form, tmp_path):
    path = write_boxes(form, tmp_path / "data")
    plain, declared = ip.load(path), ip.load(path, roles={"bbox": "tensor"})
    assert "bbox" not in plain.info.roles and declared.info.roles["bbox"] == "tensor"
    assert (declared.info.store, declared.digest) == (plain.info.store, plain.digest)
    declared.select("[:2]").save(tmp_path / "saved")
    assert ip.load(tmp_path / "saved").info.roles["bbox"] == "tensor"
    for flags in ([], ["--roles", "bbox=tensor"], []):
        main(["prepare", str(path), "--out", str(tmp_path / "out"), *flags])
        published = ip.load(tmp_path / "out")
        assert ("bbox" in published.info.roles) == bool(flags) and published.digest == plain.digest
    assert ip.load(tmp_path / "out", roles={"bbox": "tensor"}).info.roles["bbox"] == "tensor"
    with pytest.raises(ValueError, match="Did you mean 'bbox'"):
        ip.load(path, roles={"box": "tensor"})


def test_a_tensor_role_takes_a_reserved_column_and_a_held_out_split_may_lack_it(tmp_path):
    images = random_images(4)
    np.savez(
        tmp_path / "a.npz", x_train=images, y_train=[0, 1, 0, 1], mask_train=np.ones((4, 3)), x_test=images
    )
    assert ip.load(tmp_path / "a.npz", roles={"mask": "tensor"}).info.roles["source_mask"] == "tensor"
    assert list(ip.load(tmp_path / "a.npz", "test", roles={"mask": "tensor"}).info.fields) == ["image"]


def test_from_files_takes_a_tensor_role_beside_a_label_map(tmp_path):
    folder = write_masks(tmp_path / "data", 2, ["train"])
    paths = sorted(folder.glob("images/train/*"))
    fields = {"segmentation": sorted(folder.glob("masks/train/*")), "bbox": np.ones((2, 4))}
    plain = ip.from_files(paths, fields=fields, roles={"segmentation": "label_map"})
    source = ip.from_files(paths, fields=fields, roles={"segmentation": "label_map", "bbox": "tensor"})
    assert source.info.roles == {"image": "image", "segmentation": "label_map", "bbox": "tensor"}
    assert source.info.store == plain.info.store
    source.save(tmp_path / "saved")
    assert ip.load(tmp_path / "saved").info.roles == source.info.roles


def enlarged(array, multiple):
    return array.repeat(multiple, axis=0).repeat(multiple, axis=1)


def load_enlarged(folder, sizes, multiples, **options):
    """Writes and loads images whose paired image and label map are some multiple of their size."""
    for n, (size, multiple) in enumerate(zip(sizes, multiples, strict=True)):
        image, labels = (array[: size[0], : size[1]] for array in blocks(48, 64, seed=n))
        files = {
            f"small/{n}.png": encoded(image, "PNG"),
            f"large/{n}.png": encoded(enlarged(image, multiple), "PNG"),
            f"gt/{n}.png": with_palette(enlarged(labels, multiple)),
        }
        write_files(folder, files)
    templates = {"image": "small/{name}.png", "target": "large/{name}.png", "segmentation": "gt/{name}.png"}
    return ip.load(folder, files=templates, **options)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([(40, 56), (47, 31)], {}),
        ([(40, 56), (47, 31), (9, 12)], {"store_size": 13}),
        ([(40, 56), (40, 56)], {"pixel_range": (0, 255)}),
        ([(40, 55), (47, 30)], {"pixel_range": (0, 255), "store_size": 30}),
    ],
)
def test_partners_may_be_a_whole_multiple_of_their_images_size(sizes, options, tmp_path):
    for example in load_enlarged(tmp_path / "data", sizes, [3] * len(sizes), **options):
        height, width, _ = example["image"].shape
        assert example["target"].shape == (3 * height, 3 * width, 3)
        assert example["segmentation"].shape == (3 * height, 3 * width)
        assert min(height, width) <= options.get("store_size", 40)
        red = example["target"][..., 0].astype(float)
        assert np.median(np.abs(red - 40 - 80 * example["segmentation"])) < 20


def test_a_larger_partner_is_cropped_to_the_same_square_as_its_image(tmp_path):
    example = load_enlarged(tmp_path / "data", [(30, 47)], [2], pixel_range=(0, 255), store_size=30)[0]
    np.testing.assert_array_equal(example["target"], enlarged(example["image"], 2))


@pytest.mark.parametrize("options", [{}, {"store_size": 8}, {"pixel_range": (0, 255), "store_size": 8}])
def test_every_example_must_have_the_same_multiple(options, tmp_path):
    load = functools.partial(load_enlarged, tmp_path / "data", [(16, 24)] * 3, [1, 2, 2], **options)
    with pytest.raises(ip.DataError, match=r"0\.png: it is 16 x 24, but its image .* must be 32 x 48"):
        load()
    assert len(load(skip_bad_files=True)) == 2


def test_from_files_takes_larger_arrays_but_not_those_of_another_shape(tmp_path):
    image, labels = blocks()
    write_files(tmp_path, {"a.jpg": encoded(image)})
    fields = {"twin": [enlarged(image, 2)], "segmentation": [enlarged(labels, 4)]}
    example = ip.from_files([tmp_path / "a.jpg"], fields=fields, roles=ROLES, store_size=20)[0]
    assert [example[name].shape[:2] for name in ("image", *fields)] == [(20, 28), (40, 56), (80, 112)]
    with pytest.raises(ip.DataError, match="it is 80 x 56, but its image"):
        ip.from_files([tmp_path / "a.jpg"], fields=fields | {"twin": [image.repeat(2, axis=0)]}, roles=ROLES)


def test_arrays_may_pair_with_larger_arrays(tmp_path):
    images = random_images(4)
    large = np.stack([enlarged(image, 2) for image in images])
    np.savez(tmp_path / "pairs.npz", small=images, large=large)
    np.testing.assert_array_equal(
        ip.load(tmp_path / "pairs.npz", roles={"large": "image"})[:]["large"], large
    )

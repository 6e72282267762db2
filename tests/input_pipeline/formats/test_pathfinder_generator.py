import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline import hashing
from input_pipeline.formats.named.pathfinder_generator import (
    LEVELS,
    STYLES,
    Generator,
    Lattice,
    Painter,
    make_scene,
)


@pytest.mark.parametrize("side", [32, 128])
def test_an_image_depends_only_on_its_settings_seed_and_index(side):
    source = ip.pathfinder(side, level="easy", size=30, seed=1)
    np.testing.assert_array_equal(source[17:19]["image"], Generator(side, "easy", 1)(range(17, 19))["image"])
    assert (source[0]["image"] != ip.pathfinder(side, level="easy", size=1, seed=2)[0]["image"]).any()
    assert source.info.generated and source.info.name == f"generated_pathfinder{side}"


def test_a_seed_keeps_its_images():
    digests = [ip.pathfinder(side, level="intermediate", size=8).digest[:12] for side in STYLES]
    assert digests == ["28c815c34d73", "c2884471656f", "9e88ef247b8f", "cdc4aaf9fcd3"]
    assert [ip.pathfinder(side, size=8).digest[:12] for side in (32, 128)] == ["9df5b59d1b8c", "0ab834becf26"]


@pytest.mark.slow
def test_on_hard_the_discs_distance_hardly_depends_on_the_label():
    keys = hashing.fold(hashing.named_key("test"), np.arange(200, dtype=np.uint32))
    scene = make_scene(Lattice(32, STYLES[32], 1), 14, keys)
    to_ends = np.linalg.norm(scene.paths.points[:, [13, 27]] - scene.discs[:, :1], axis=-1)
    assert np.ptp(to_ends, axis=1).max() <= 1.5


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("side", STYLES)
def test_the_label_says_whether_one_unbroken_path_joins_the_discs(side, level):
    style, dashes, count = STYLES[side], LEVELS[level].dashes, 40
    lattice = Lattice(side, style, style.margins[-1])
    scene = make_scene(
        lattice, dashes, hashing.fold(hashing.named_key("test"), np.arange(count, dtype=np.uint32))
    )
    images, paths = Painter(lattice).paint(scene)[..., 0], scene.paths.points.reshape(count, 2, dashes, 2)
    strides = np.linalg.norm(np.diff(paths, axis=2), axis=-1)
    extra = strides - style.dash_length - 2 * lattice.margin  # a first dash starts at its other end
    assert np.abs(extra[:, :, 1:]).max() <= 1 and extra.max() < style.dash_length + 2
    assert paths.min() > style.border and paths.max() < side - style.border - 1
    for image, both, (start, end), label in zip(images, paths, scene.discs, scene.labels, strict=True):
        marked = np.linalg.norm(both[:, 0] - start, axis=-1).argmin()
        assert (both[marked if label else 1 - marked, -1] == end).all()
        assert min(image[tuple(start)], image[tuple(end)]) > 180 and image.max() == 255
        assert image[tuple(both.reshape(-1, 2).T)].min() > 20


@pytest.mark.slow
def test_the_two_labels_are_equally_likely():
    assert ip.pathfinder(32, size=4000).column("label").mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("options", "message"), [({"resolution": 48}, "32, 64"), ({"level": "hrd"}, "'hard'")]
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        ip.pathfinder(**options)


@pytest.mark.parametrize("level", LEVELS)
def test_there_is_as_much_ink_as_in_the_published_images(real_data, level):
    published = ip.load("pathfinder32", level, data_dir=real_data).column("image").mean()
    assert ip.pathfinder(32, level=level, size=1000).column("image").mean() == pytest.approx(
        published, rel=0.07
    )

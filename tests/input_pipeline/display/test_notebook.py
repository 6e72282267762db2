"""What a notebook shows for sources, loaders and recipes."""

import base64
import dataclasses
import html.parser
import io
import pickle
import re

import jax
import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from input_pipeline.sources.source import WithInfo
from tests import clusters
from tests.helpers import assert_same, python, random_images, small_source
from tests.photos import write_classes, write_masks

MARKUP = "<script>alert(1)</script> & \"a\" 'b'"
NAMES = ["cat", "dog", "owl", "eel"]


class Shown(html.parser.HTMLParser):
    """An object's HTML, parsed into its tags, its pieces of text and its images."""

    def __init__(self, shown):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], []
        self.html = shown._repr_html_()
        self.feed(self.html)
        self.text = "\n".join(self.texts)
        self.ids = [int(each) for each in re.findall(r"^id (\d+)$", self.text, re.MULTILINE)]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            data = base64.b64decode(dict(attributes)["src"].partition(",")[2])
            self.images.append(np.asarray(Image.open(io.BytesIO(data))))

    def handle_data(self, text):
        self.texts.append(text)

    def label_of(self, example_id):
        return self.texts[self.texts.index(f"id {example_id}") - 1]


class Counted:
    """A user's object that notes which examples are read."""

    def __init__(self, size):
        self.size, self.read, self.error = size, [], None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.error:
            raise self.error
        self.read.append(index)
        return random_images(1, seed=index)[0], index % 4


def named_source(count=40, **fields):
    arrays = {"image": random_images(count), "label": np.arange(count) % 4, **fields}
    return ip.from_arrays(arrays, class_names=NAMES)


def mapped(field, function, step=ip.map_examples):
    return step(lambda example, _: {**example, field: function(example[field])})


def test_a_source_shows_its_summary_and_its_examples_as_stored():
    source = named_source()
    shown = Shown(source)
    assert {"40", "image uint8 (8, 8, 3), label int64 ()", "4 (cat, dog, owl, eel)"} <= {*shown.texts}
    assert len(set(shown.ids)) == 16
    np.testing.assert_array_equal(shown.images, source[shown.ids]["image"])
    assert [shown.label_of(each) for each in shown.ids] == [NAMES[each % 4] for each in shown.ids]


@pytest.mark.parametrize("labels", [np.arange(640) // 160, np.arange(640) % 4], ids=["sorted", "cyclic"])
def test_the_examples_cover_the_classes(labels):
    assert set(labels[Shown(named_source(640, label=labels)).ids]) == {0, 1, 2, 3}


def test_users_text_is_escaped():
    def function(example, _):
        return example

    arrays = {"image": random_images(2), "label": [0, 1], MARKUP: random_images(2)}
    source = ip.from_arrays(arrays, class_names=[MARKUP, "猫 $x$ \udcff"], roles={MARKUP: "image"})
    source = WithInfo(source, dataclasses.replace(source.info, name=MARKUP, origin=MARKUP))
    step = ip.map_examples(function, name=MARKUP)
    recipe = ip.recipes.Recipe(
        {"train": source, MARKUP: source}, train_transform=step, eval_transform=step, batch_size=8
    )
    for each in (source, recipe.train, recipe.eval(MARKUP), recipe):
        shown = Shown(each)
        assert shown.tags == {"div", "b", "img"} and "mathjax_ignore" in shown.html
        assert (shown.label_of(0), shown.label_of(1)) == (MARKUP, "猫 $x$ ?")


@pytest.mark.parametrize(
    ("label", "names", "text"),
    [
        (-1, NAMES, "-1"),
        (10**9, None, "1000000000"),
        (True, ["no", "yes"], "yes"),
        (b"owl", None, "owl"),
        (0.123456, None, "0.1235"),
        ([1, 0, 0, 1], NAMES, "cat, eel"),
        ([0, 0, 0, 0], NAMES, "none"),
        ([0.02, 0.94, 0.02, 0.02], NAMES, "dog 94%"),
        ([0.001, 0.999, 0, 0], NAMES, "dog"),
        ([1.5, 2, 3, 4], None, "1.5, 2, 3, ..."),
        ([0.75, 0, 1, 0], NAMES, "cat 0.75, owl 1"),
    ],
)
def test_every_kind_of_label_has_a_caption(label, names, text):
    source = ip.from_arrays({"image": random_images(1), "label": np.array([label])}, class_names=names)
    assert Shown(source).label_of(0) == text


def test_text_is_the_caption_where_there_is_no_label():
    source = ip.from_arrays({"image": random_images(2), "caption": [MARKUP, "long " * 100]})
    shown = Shown(source)
    assert shown.label_of(0) == MARKUP and len(shown.label_of(1)) == 80
    assert Shown(ip.from_arrays({"image": random_images(2)})).texts[-2:] == ["id 0", "id 1"]


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float32])
@pytest.mark.parametrize(("pixel_range", "white"), [(None, 255), ((0, 4000), 64)])
def test_high_bit_depth_images_are_drawn_on_their_range(dtype, pixel_range, white):
    images = np.zeros((8, 8, 8), dtype)
    images[:, :4] = 1000
    source = ip.from_arrays({"image": images}, pixel_range=pixel_range)
    for each in (source, ip.Loader(source, 8, transform=ip.random_flip())):
        assert np.unique(Shown(each).images).tolist() == [0, white]


def test_photos_keep_their_shapes_and_label_maps_are_painted(tmp_path):
    source = ip.load(write_masks(tmp_path / "streets"))
    shown = Shown(source)
    assert shown.texts.count("segmentation") == len(source)
    for number, image, painted in zip(shown.ids, shown.images[::2], shown.images[1::2], strict=True):
        assert image.shape == painted.shape == source[number]["image"].shape
        assert np.abs(image.astype(int) - painted).mean() > 10


def test_the_output_is_small_with_large_images_and_many_classes():
    arrays = {"image": random_images(16, (500, 400, 3)), "label": np.arange(16)}
    shown = Shown(ip.from_arrays(arrays, class_names=[f"class{n}" for n in range(1000)]))
    assert "class19, and 980 more" in shown.text and len(shown.images) == 16 and len(shown.html) < 150_000


def test_data_without_images_has_only_a_summary():
    source = ip.from_arrays({"inputs": np.ones((16, 64), np.int32), "label": np.arange(16)})
    for each in (source, ip.Loader(source, 8)):
        shown = Shown(each)
        assert "inputs int32 (64,)" in shown.text and not shown.images and "drawn" not in shown.text


def test_only_the_examples_that_are_shown_are_read():
    data = Counted(10**9)
    source = ip.as_source(data)
    for each in (source, ip.Loader(source, 4096, transform=ip.normalize())):
        data.read.clear()
        assert Shown(each).ids == data.read and len(data.read) == 16


def test_a_streamed_source_is_shown_like_a_local_one(server):
    local = small_source(600)
    local.save(server.folder / "b/set")
    streamed = ip.load(f"{server.url}/b/set", cache_limit=0)
    assert streamed.remotes
    np.testing.assert_array_equal(Shown(streamed).images, Shown(local).images)


def test_a_failure_to_draw_leaves_the_summary():
    data = Counted(50)
    source = ip.as_source(data)
    loader = ip.Loader(source, 8)
    data.error = OSError(MARKUP)
    for shown in map(Shown, (source, loader)):
        assert "image uint8 (8, 8, 3)" in shown.text and shown.tags == {"div", "b"}
        assert f"could not be drawn. OSError: {MARKUP} while reading example" in shown.text


SCALE = ip.normalize(mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.1))


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [ip.random_crop(8, pad=2), ip.random_flip(), SCALE],
        [ip.rand_augment(), SCALE],
        [SCALE, ip.one_hot(4), ip.mixup(1.0, per_example=True)],
        [SCALE, ip.one_hot(4), ip.cutmix(1.0)],
        [SCALE, ip.one_hot(4), ip.mixup(1.0), mapped("image", np.fliplr, ip.map_numpy)],
        [SCALE, mapped("image", lambda images: jax.numpy.roll(images, 5, axis=0), ip.map_batch)],
    ],
)
def test_a_loader_shows_the_first_rows_of_step_zero(steps):
    loader = ip.Loader(named_source(100), 48, seed=3, transform=ip.chain(*steps), order=ip.orders.blocks())
    shown, batch = Shown(loader), jax.device_get(loader[0])
    assert {"3 per epoch, of size 48", "blocks()", "3", repr(loader.transform)} <= {*shown.texts}
    assert shown.ids == batch["id"][:16].tolist()
    expected = 255 * (batch["image"] * SCALE.std + SCALE.mean) if steps else batch["image"]
    np.testing.assert_allclose(shown.images, expected[:16], atol=1)


def test_mixed_labels_name_both_classes():
    transform = ip.chain(ip.one_hot(4), ip.mixup(8.0))
    loader = ip.Loader(named_source(), 40, transform=transform, shuffle=False)
    cat, _, _, eel = loader[0]["label"][0].tolist()
    texts = Shown(loader).texts
    assert {*texts[: texts.index("id 0")][-2:]} == {f"cat {cat:.0%}", f"eel {eel:.0%}"}


@pytest.mark.parametrize(
    "function",
    [lambda x: x.transpose(2, 0, 1), lambda x: x.reshape(-1), lambda x: x.reshape(-1, 3), lambda x: x / 255],
)
def test_images_that_a_function_reshapes_or_scales_are_drawn(function):
    source = named_source()
    shown = Shown(ip.Loader(source, 8, transform=mapped("image", function)))
    np.testing.assert_allclose(shown.images, source[shown.ids]["image"].astype(int), atol=4)


def test_features_are_not_drawn_as_images():
    shown = Shown(ip.Loader(named_source(), 8, transform=mapped("image", lambda x: x.ravel()[:10])))
    assert "each example has the shape (10,)" in shown.text and not shown.images


@pytest.mark.parametrize("last", [ip.chain(), ip.one_hot(4)])
@pytest.mark.parametrize(("function", "text"), [(lambda x: x, "dog"), (lambda x: 3 - x, "2")])
def test_changed_labels_do_not_get_the_sources_names(function, text, last):
    loader = ip.Loader(named_source(), 8, transform=ip.chain(mapped("label", function), last), shuffle=False)
    assert Shown(loader).label_of(1) == text


def test_each_view_is_drawn_on_its_own_scale():
    source = named_source()
    shown = Shown(ip.Loader(source, 8, transform=ip.views(a=(SCALE, 1), b=(ip.normalize(), 1))))
    assert shown.texts.count("a 0") == shown.texts.count("b 0") == 8
    np.testing.assert_array_equal(shown.images, source[shown.ids]["image"].repeat(2, axis=0))


def test_evaluation_shows_no_padding():
    shown = Shown(ip.eval_batches(named_source(3), 8, transform=ip.normalize()))
    assert shown.ids == [0, 1, 2] and len(shown.images) == 3 and "1 in all, of size 8" in shown.texts


def test_a_recipe_shows_its_splits_and_chains(tmp_path):
    photos = ip.load(write_classes(tmp_path / "photos"))
    splits = {"train": photos.select(slice(8)), "test": photos.select(slice(8, 12))}
    recipe = ip.recipes.classification(splits, image_size=16, batch_size=8)
    shown = Shown(recipe)
    chains = repr(recipe.train.transform), repr(recipe.eval().transform)
    assert {"8 in train, 4 in test", *chains} <= {*shown.texts}
    assert shown.ids == recipe.train[0]["id"].tolist() and shown.images[0].shape == (16, 16, 3)


def test_a_recipe_shows_the_classes_of_every_split():
    splits = {"train": small_source(3), "test": small_source(8, seed=1)}
    texts = Shown(ip.recipes.classification(splits, batch_size=8)).texts
    assert texts[texts.index("classes") + 1] == "4"


def test_sequences_are_drawn_as_the_images_that_they_came_from():
    source = small_source(shape=(6, 10, 1))
    shown = Shown(ip.recipes.lra({"train": source}, flatten=True, batch_size=8))
    np.testing.assert_array_equal(shown.images, source[shown.ids]["image"].repeat(3, axis=-1))


def test_showing_changes_nothing():
    loader = ip.Loader(named_source(), 8, transform=ip.chain(ip.random_flip(), ip.normalize()))
    with loader.iterate() as batches:
        next(batches)
        before = batches.get_state(), pickle.dumps(loader)
        with jax.transfer_guard("disallow"):
            shown = Shown(loader)
        assert len(shown.images) == 8 and shown.html == loader._repr_html_()
        assert (batches.get_state(), pickle.dumps(loader)) == before
        assert_same(next(batches), loader[1])


@pytest.mark.slow
def test_one_process_of_two_can_show_a_loader_alone():
    results = clusters.run(["-m", "tests.programs.notebook"], 2)
    assert [code for code, _, _ in results] == [0, 0], results
    assert "16 images" in results[1][1]


@pytest.mark.slow
def test_importing_the_library_does_not_import_the_display():
    result = python("-c", "import sys, input_pipeline; print('input_pipeline.display' in sys.modules)")
    assert result.stdout == "False\n"

"""For any source and chain, every path gives what plain NumPy does, or all refuse when the loader is made."""

import collections
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from input_pipeline.transforms.links import links_of, split_geometric
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from PIL import Image

import input_pipeline as ip
from input_pipeline.execution import cutting
from input_pipeline.loading.loader import runner_of
from tests.helpers import ONE_DEVICE, write_files
from tests.photos import encoded
from tests.reference import Reference, Refused, need

CASES, CASES_IN_A_TEST = int(os.environ.get("INPUT_PIPELINE_CASES", "24")), 50
FOUR_DEVICES = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("rows",)), PartitionSpec("rows"))
SIZE, ROWS, NUM_CLASSES = 6, 4, 4

STRIDES = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda x: np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2),
    lambda x: np.ascontiguousarray(np.moveaxis(x, -1, 1)).transpose(0, *range(2, x.ndim), 1),
    lambda x: np.ascontiguousarray(x[::-1, ::-1, ::-1])[::-1, ::-1, ::-1],
    lambda x: x.repeat(2, axis=0).repeat(2, axis=2)[::2, :, ::2],
    lambda x: np.broadcast_to(x[:1], x.shape),
    lambda x: np.broadcast_to(x[..., :1], x.shape),
]
WORDS = np.array(["ant", "bee", "cat", "dog"])
# From class numbers: the labels that the source is given, and those that a plain batch must hold.
LABELS = [
    *(lambda n, kind=kind: (n.astype(kind), n) for kind in ("i8", "i4", "u1", ">i2")),
    lambda n: (n[:, None], n[:, None]),
    lambda n: (n[:, None] % 2, n[:, None] % 2),
    lambda n: (WORDS[n], n),
    lambda n: (WORDS[n].astype(bytes)[::-1].copy()[::-1], n),
    lambda n: (n > 1, n > 1),
    lambda n: (n + 1, n + 1),
    lambda n: (n - 1, n - 1),
    lambda n: (n % 2 * 2 - 1, n % 2 * 2 - 1),
    lambda n: (n / 2, n / 2),
    lambda n: (np.eye(NUM_CLASSES)[n], np.eye(NUM_CLASSES)[n]),
    lambda n: (np.asfortranarray(n[:, None] >> np.arange(2) & 1), n[:, None] >> np.arange(2) & 1),
    lambda n: (None, None),
]


def count_rows(example, key):
    return {**example, "rows": jnp.asarray(len(example["image"]))}


def draw_chain(draw, side):
    """Sizes mostly fall, so that most crops fit."""

    def size():
        nonlocal side
        sides = [draw.randint(max(1, side - 3), side + (draw.random() < 0.1)) for _ in range(2)]
        side = min(sides)
        return draw.choice([side, tuple(sides)])

    def flag():
        return draw.random() < 0.3

    geometric = [
        lambda: ip.random_crop(size(), pad=draw.choice([0, 1, 3, side])),
        lambda: ip.center_crop(size()),
        ip.random_flip,
        lambda: ip.resize(draw.choice([size(), side + draw.randint(0, 9)]), antialias=flag()),
        lambda: ip.resize(short_side=draw.randint(side, side + 4), antialias=flag()),
        lambda: ip.random_resized_crop(size(), antialias=flag()),
    ]
    scaling = [*[ip.normalize] * 3, lambda: ip.normalize(mean=(0.4, 0.5, 0.6), std=0.25)]
    labels = [lambda: ip.one_hot(NUM_CLASSES + flag())]
    mixing = [lambda: ip.mixup(0.8, per_example=flag()), lambda: ip.cutmix(1.0, per_example=flag())]
    others = [
        ip.grayscale,
        ip.colorize,
        lambda: ip.color_jitter(brightness=0.4, contrast=0.3 * flag(), saturation=0.5 * flag()),
        lambda: ip.cutout(size()),
        lambda: ip.add_noise(0.5),
        lambda: ip.map_examples(count_rows),
    ]
    anything = [*geometric, *scaling, *labels, *mixing, *others]
    odds = [(geometric, 0.7), (geometric, 0.5), (geometric, 0.25), (others, 0.25), (scaling, 0.8)]
    odds += [(anything, 0.15), ((labels, mixing), 0.2), (labels, 0.12), (anything, 0.1)]
    groups = [
        each
        for group, odd in odds
        if draw.random() < odd
        for each in (group if isinstance(group, tuple) else [group])
    ]
    steps = [draw.choice(group)() for group in groups]
    # The images may not change after add_noise, so it goes last.
    return ip.chain(*sorted(steps, key=lambda step: isinstance(step, ip.add_noise)))


def make_source(form, images, labels, folder):
    fields = {} if labels is None else {"label": labels}
    if form in ("png", "jpeg"):
        return ip.from_files(sorted(folder.glob("*.photo")), fields=fields or None)
    if form in ("arrays", "store"):
        source = ip.from_arrays({"image": images, **fields})
        return source if form == "arrays" else source.save(folder / "store") or ip.load(folder / "store")
    held = (
        (lambda x: encoded(x, "PNG"))
        if "bytes" in form
        else Image.fromarray
        if form == "pillow"
        else np.asarray
    )
    examples = [{"image": held(x), **{k: v[n] for k, v in fields.items()}} for n, x in enumerate(images)]
    return ip.as_source(examples, mixed_sizes=form == "mixed bytes")


def run_case(number, folder, monkeypatch):
    draw, generator = random.Random(number), np.random.RandomState(number)
    form = draw.choice(
        ["arrays"] * 4 + ["store", "object", "large object", "pillow", "png", "png", "jpeg", "bytes"]
    )
    is_rgb = form not in ("arrays", "store", "object")
    channels, least = (
        (3,) if is_rgb else draw.choice([(), (1,), (2,), (3,), (3,), (4,)]),
        160 if form == "jpeg" else 1,
    )
    shape = draw.randint(least, least + 13), draw.randint(least, least + 13)
    dtype = np.uint8 if is_rgb else draw.choice([np.uint8] * 20 + [np.int8, np.uint16, np.float32, bool])
    images = draw.choice(STRIDES)(generator.randint(256, size=(SIZE, *shape, *channels)).astype(dtype))
    labels, numbers = draw.choice(LABELS)(generator.permutation(SIZE) % NUM_CLASSES)
    transform, training = draw_chain(draw, min(*shape, 12)), draw.random() < 0.7
    leading = split_geometric(links_of(transform))[0]
    resizes = sum("resize" in link.step.kind for link in leading)
    if form == "bytes" and any(getattr(link.step, "size", None) for link in leading):
        form = "mixed bytes"
    if form == "jpeg" and resizes:  # shrinking a JPEG as it is decoded averages, by design
        form, images = "png", images[:, :12, :13]
    if form in ("png", "jpeg"):
        write_files(folder, {f"{n}.photo": encoded(x, form.upper()) for n, x in enumerate(images)})
        images = np.stack([Image.open(file) for file in sorted(folder.glob("*.photo"))])
    for name in ("_LARGE_IMAGE_BYTES", "_LARGE_BATCH_BYTES"):
        monkeypatch.setattr(cutting, name, 0 if form == "large object" else 1 << 30)

    def stream(source, sharding, transform):
        return (ip.Loader if training else ip.eval_batches)(
            source, ROWS, transform=transform, sharding=sharding
        )

    # Step 1 spans two epochs, or in evaluation is half padding.
    plan = runner_of(stream(ip.from_arrays({"x": np.arange(SIZE)}), ONE_DEVICE, None)).sampler.plan(
        range(1, 2)
    )
    ids, fields = plan.rows["id"], {"image": images.reshape(*images.shape[:3], -1), "label": numbers}
    start = {
        k: np.stack([v[n] if n >= 0 else np.zeros_like(v[0]) for n in ids])
        for k, v in fields.items()
        if v is not None
    }
    start |= {"id": ids} if training else {"id": ids, "mask": ids >= 0}
    every_label = numbers.ravel() if numbers is not None and numbers.size == SIZE else None
    try:
        need(dtype == np.uint8)
        expected = Reference(start, every_label).run(transform, plan.keys)
    except Refused:
        for sharding in (ONE_DEVICE, FOUR_DEVICES):
            with pytest.raises(ValueError):
                made = stream(make_source(form, images, labels, folder), sharding, transform)
                if made.source.info.in_place:  # its labels and sizes are checked as they come
                    list(made.iterate(stop=2) if training else made)
        return {"refused"}

    source = make_source(form, images, labels, folder)
    one, four = (stream(source, sharding, transform) for sharding in (ONE_DEVICE, FOUR_DEVICES))
    raw, draws = one._maker.make(1, raw=True)
    if source.info.encoded:  # these are rounded to uint8 at each resize, and what follows must be exact
        moved = Reference(start, every_label).run(transform, plan.keys, slice(len(leading)))["image"]
        np.testing.assert_allclose(raw["image"], moved, atol=1.5 * resizes)
        rest = Reference({**start, "image": np.asarray(raw["image"])}, every_label)
        expected = rest.run(transform, plan.keys, slice(len(leading), None))
    is_fused = runner_of(one).stages[-1].name == "transfer"
    batches = [
        one._maker.make(1),
        four._maker.make(1),
        *([jax.jit(transform)(raw, draws)] if is_fused else []),
    ]
    for batch in jax.device_get(batches):
        assert batch.keys() == expected.keys()
        for name, values in expected.items():
            assert batch[name].shape == values.shape and batch[name].dtype == batches[0][name].dtype, name
            assert (batch[name].dtype.kind == "f") == (values.dtype.kind == "f"), name
            tolerance = 2e-5 * max(1, np.abs(values.astype(float)).max()) + 1e-4 * (name == "noisy")
            np.testing.assert_allclose(batch[name].astype(float), values, atol=tolerance, err_msg=name)
    return {"agreed", form, "fused" if is_fused else "jit only"}


@pytest.mark.parametrize("first", range(0, CASES, CASES_IN_A_TEST))
def test_every_path_agrees_with_numpy_or_all_refuse(first, tmp_path, monkeypatch):
    counts, numbers = collections.Counter(), range(CASES)[first : first + CASES_IN_A_TEST]
    for number in numbers:
        try:
            counts.update(run_case(number, tmp_path / str(number), monkeypatch))
        except BaseException as error:
            error.add_note(f"in case {number}")
            raise
    print(dict(counts))
    assert counts["agreed"] > len(numbers) / 3
    if CASES > CASES_IN_A_TEST:
        jax.clear_caches()  # thousands of programs would use up the memory maps

"""For any source and chain, every path gives what `tests/reference.py` does, or the loader refuses it.

Each case draws a source and a chain from its number. INPUT_PIPELINE_CASES sets how many there are, and
INPUT_PIPELINE_FIRST_CASE where they start, so that one that failed can be run by itself.
"""

import collections
import functools
import inspect
import itertools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from PIL import Image

import input_pipeline as ip
from input_pipeline.transforms.color import as_tokens
from input_pipeline.transforms.geometry import exact_resize, resize_to_fill
from input_pipeline.transforms.noise import diffuse
from tests import reference
from tests.helpers import ONE_DEVICE, write_files
from tests.photos import encoded
from tests.reference import Refused, Scale

FIRST_CASE = int(os.environ.get("INPUT_PIPELINE_FIRST_CASE", "0"))
CASES = range(FIRST_CASE, FIRST_CASE + int(os.environ.get("INPUT_PIPELINE_CASES", "16")))
CASES_IN_A_TEST = 50
FOUR_DEVICES = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("rows",)), PartitionSpec("rows"))
# The batch at STEP spans two epochs in training, and ends with a row of padding in evaluation.
SIZE, ROWS, STEP, NUM_CLASSES = 7, 4, 1, 4

ARRAY_FORMS = ["arrays", "arrays", "arrays", "arrays", "store", "object"]
PHOTO_FORMS = ["pillow", "bytes", "png", "png", "jpeg", "large jpeg"]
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
# A dtype and its pixel_range. Each range spans 255 times a power of two, so that bringing it to 0 to 255 is
# exact, and no rounding error decides on which side of a threshold a pixel lies.
HIGH_BIT_DEPTHS = [
    (np.uint16, (0, 4080)),
    (np.int16, (-1020, 1020)),
    (np.float32, (0, 255 / 256)),
    (np.float16, (0, 255 / 128)),
    (np.uint16, None),
]
NAMES = np.array(["ant", "bee", "cat", "dog"])
# From class numbers: the labels that the source is given, and those that a plain batch must hold.
LABELS = [
    *(lambda n, kind=kind: (n.astype(kind), n) for kind in ("i8", "i4", "u1", ">i2")),
    lambda n: (n[:, None], n[:, None]),
    lambda n: (n[:, None] % 2, n[:, None] % 2),
    lambda n: (NAMES[n], n),
    lambda n: (NAMES[n].astype(bytes)[::-1].copy()[::-1], n),
    lambda n: (n > 1, n > 1),
    lambda n: (n + 1, n + 1),
    lambda n: (n - 1, n - 1),
    lambda n: (n % 2 * 2 - 1, n % 2 * 2 - 1),
    lambda n: (n / 2, n / 2),
    lambda n: (np.eye(NUM_CLASSES)[n], np.eye(NUM_CLASSES)[n]),
    lambda n: (np.asfortranarray(n[:, None] >> np.arange(2) & 1), n[:, None] >> np.arange(2) & 1),
    lambda n: (None, None),
]


# A user's functions. The JAX ones take NumPy too, so that the reference compiles nothing for each shape.


def upside_down(example, key):
    return {**example, "image": example["image"][::-1]}


def ticket_for_example(example, key):
    return {**example, "ticket": jax.random.key_data(key)[0]}


def ticket_for_batch(batch, key):
    return {**batch, "batch_ticket": jnp.full(len(batch["id"]), jax.random.key_data(key)[0])}


def mirror_batch(batch, key):
    return {**batch, "image": batch["image"][:, :, ::-1]}


def speckle(example, generator):
    assert example["id"] >= 0, "map_numpy saw padding"
    image = example["image"].copy()
    image[generator.random(image.shape[:2]) < 0.2] = 0
    return {**example, "image": image}


def measure_caption(example, generator):
    caption = example.get("caption", "")
    assert isinstance(caption, str)
    return {**example, "length": np.int32(len(caption) + 100 * generator.integers(100))}


def unchanged(example, generator):
    return example


class Drawer(random.Random):
    def chance(self, probability):
        return self.random() < probability


class Data:
    """A drawn data set. `given` has the columns that its source gets, and `held` those that a batch holds."""

    def __init__(self, draw, folder):
        self.draw, self.folder = draw, folder
        self.generator = np.random.RandomState(draw.getrandbits(32))
        self.form = draw.choice(ARRAY_FORMS + PHOTO_FORMS)
        self.is_photos = self.form in PHOTO_FORMS
        self.has_mixed_sizes = self.is_photos and draw.chance(0.4)
        self.given, self.held, self.roles, self.scales = {}, {}, {}, {}
        self.add_images()
        self.add_paired_fields()
        self.add_other_fields()

    def add_images(self):
        draw = self.draw
        # Equalize changes only images of more than 255 pixels.
        least = {"jpeg": 12, "large jpeg": 160}.get(self.form) or draw.choice([1, 1, 3, 3, 12])
        self.sizes = [(draw.randint(least, least + 9), draw.randint(least, least + 9)) for _ in range(SIZE)]
        if not self.has_mixed_sizes:
            self.sizes = [draw.choice([self.sizes[0], self.sizes[0], (self.sizes[0][0],) * 2])] * SIZE
        self.channels = (3,) if self.is_photos else draw.choice([(), (1,), (2,), (3,), (3,), (3,), (4,)])
        self.dtype, self.pixel_range = np.uint8, None
        if not self.is_photos and draw.chance(0.25):
            self.dtype, self.pixel_range = draw.choice(HIGH_BIT_DEPTHS)
        is_standard = self.dtype == np.uint8 or self.pixel_range is not None
        self.scales["image"] = Scale(*(self.pixel_range or (0, 255)), is_standard)
        self.add_pixels("image", "image", self.dtype, self.scales["image"], self.channels, multiple=1)

    def add_paired_fields(self):
        draw = self.draw
        multiples = [1] if self.form == "large jpeg" else [1, 1, 1, 2, 3]
        if draw.chance(0.3):
            dtype = draw.choice([np.uint8, np.int32]) if self.form in ("arrays", "store") else np.int32
            self.add_pixels("segmentation", "label_map", dtype, Scale(0, 10), (), draw.choice(multiples))
        if draw.chance(0.25):
            dtype = (
                np.uint8 if self.is_photos else draw.choice([self.dtype, self.dtype, np.uint8, np.float32])
            )
            scale = self.scales["image"] if dtype == self.dtype else Scale()
            if dtype in (self.dtype, np.uint8):
                self.scales["target"] = scale
            role = "image" if "target" in self.scales else "value_map"
            self.add_pixels("target", role, dtype, scale, self.channels, draw.choice(multiples))

    def add_pixels(self, name, role, dtype, scale, channels, multiple):
        shapes = [(multiple * height, multiple * width, *channels) for height, width in self.sizes]
        column = [self.generator.uniform(scale.black, scale.white, shape).astype(dtype) for shape in shapes]
        if not self.is_photos:
            column = self.draw.choice(STRIDES)(np.stack(column))
        self.roles[name], self.given[name] = role, column
        self.held[name] = [np.atleast_3d(each) for each in column] if role != "label_map" else column
        if name == "image" and self.form.endswith(("png", "jpeg")):
            files = {f"{n}.photo": encoded(x, self.form.split()[-1].upper()) for n, x in enumerate(column)}
            write_files(self.folder, files)
            self.given[name] = [self.folder / file for file in files]
            self.held[name] = [np.asarray(Image.open(path)) for path in self.given[name]]

    def add_other_fields(self):
        labels, numbers = self.draw.choice(LABELS)(self.generator.permutation(SIZE) % NUM_CLASSES)
        self.every_label = None
        if labels is not None:
            self.given["label"] = labels
            self.held["label"] = numbers.astype(jax.dtypes.canonicalize_dtype(numbers.dtype))
            self.every_label = numbers.ravel() if numbers.size == SIZE else None
        if self.draw.chance(0.3):
            self.held["caption"] = ["a café" + "!" * n for n in range(SIZE)]
            self.given["caption"] = np.array(self.held["caption"])
        if self.draw.chance(0.03):
            self.given["keypoints"] = self.held["keypoints"] = np.ones((SIZE, 6), np.float32)

    def source(self):
        options = {"roles": {name: role for name, role in self.roles.items() if name != "image"} or None}
        if self.form.endswith(("png", "jpeg")):
            fields = {name: column for name, column in self.given.items() if name != "image"}
            return ip.from_files(self.given["image"], fields=fields or None, **options)
        if self.form in ("arrays", "store"):
            source = ip.from_arrays(self.given, pixel_range=self.pixel_range, **options)
            if self.form == "arrays":
                return source
            source.save(self.folder / "store")
            return ip.load(self.folder / "store")
        wrap = {"object": np.asarray, "pillow": Image.fromarray, "bytes": lambda x: encoded(x, "PNG")}
        examples = [{name: column[n] for name, column in self.given.items()} for n in range(SIZE)]
        examples = [example | {"image": wrap[self.form](example["image"])} for example in examples]
        return ip.as_source(
            examples, mixed_sizes=self.has_mixed_sizes, pixel_range=self.pixel_range, **options
        )

    def batch(self, ids, keys):
        """Returns the reference's batch of these examples, before any step."""
        examples = [
            {"id": n} | {name: column[n] for name, column in self.held.items()} for n in ids[ids >= 0]
        ]
        batch = reference.Batch(examples, keys, self.roles, self.scales, self.every_label)
        return batch.replace(has_unmovable_field="keypoints" in self.held)


class Steps:
    """Draws short transforms that suit an image. Each rounds pixels at most once, near its end."""

    def __init__(self, draw, image, data):
        self.draw, self.data = draw, data
        self.height, self.width, self.channels = image.shape[-3:]

    def size(self, least=1):
        """Returns a size that mostly fits within the image."""
        sides = [min(side, 18) for side in (self.height, self.width)]
        size = tuple(max(least, side + self.draw.randint(-4, 1)) for side in sides)
        return self.draw.choice([size, min(size)])

    def least_resized(self):
        """Returns the least side to resize to. A JPEG that shrinks twofold is decoded at a reduced size."""
        return 12 if "jpeg" in self.data.form else self.draw.choice([1, 1, self.draw.randint(1, 18)])

    def resampling(self):
        method = self.draw.choice(["bilinear", "bilinear", "bilinear", "bicubic", "area", "nearest"])
        return {"method": method, "antialias": self.draw.chance(0.5)}

    def flip(self):
        return self.draw.choice(
            [ip.random_flip, ip.random_flip, ip.alternating_flip, ip.random_vertical_flip]
        )()

    def crop(self, size=None, *, may_be_too_large=True):
        size, pad_if_needed = size or self.size(), not may_be_too_large or self.draw.chance(0.3)
        if self.draw.chance(0.3):
            return ip.center_crop(size, pad_if_needed=pad_if_needed)
        return ip.random_crop(size, pad=self.draw.choice([0, 0, 1, 3]), pad_if_needed=pad_if_needed)

    def to_one_size(self, size=None, may_be_exact=True):
        """Returns a transform that brings images of any sizes to one."""
        draw, least = self.draw, self.least_resized()
        size = size or self.size(least)
        crop, side = self.crop(size, may_be_too_large=False), int(np.max(size)) + draw.randint(0, 2)
        if self.height > 100 or ("jpeg" in self.data.form and np.min(size) < least):
            return crop
        box = draw.choice([{}, {}, {"scale": (0.9, 1.0), "ratio": (2.0, 3.0)}])
        low = 0.6 if "jpeg" in self.data.form else 0.3
        scale = ip.random_scale(low, 2.0, short_side=draw.choice([None, side + 8]), **self.resampling())
        # Only compat uses exact_resize, and never to make views of photos.
        exact = exact_resize(size, antialias=False) if may_be_exact else crop
        options = [
            crop,
            ip.resize(size, **self.resampling()),
            ip.chain(ip.resize(short_side=side, **self.resampling()), ip.center_crop(size)),
            ip.random_resized_crop(size, **box, **self.resampling()),
            ip.chain(scale, draw.choice([ip.chain(), self.flip()]), crop),
            draw.choice([resize_to_fill(size), exact]),
        ]
        if (
            "jpeg" not in self.data.form
        ):  # They may shrink a JPEG so far that it is decoded at a reduced size.
            fitting = ip.resize_with_pad(size, centered=draw.chance(0.5), **self.resampling())
            options.append(
                draw.choice([fitting, ip.large_scale_jitter(size, scale=(0.5, 2), **self.resampling())])
            )
        return draw.choice(options)

    def geometric(self):
        short_side = max(self.least_resized(), min(self.height, self.width) - self.draw.randint(0, 4))
        options = {
            self.crop: 3,
            self.flip: 3,
            self.to_one_size: 5,
            lambda: ip.resize(short_side=short_side, **self.resampling()): 1,
            lambda: ip.random_rotate(self.draw.choice([10, 45, 180])): 2,
            ip.random_quarter_turn: 2,
        }
        return self.draw.choices(list(options), list(options.values()))[0]()

    def policy(self):
        space = self.draw.choice(["timm", "torchvision", "big_vision"])
        magnitude = self.draw.choice([0.5, 2, 9, 10])
        return ip.trivial_augment() if self.draw.chance(0.25) else ip.rand_augment(1, magnitude, space)

    def colour(self):
        draw = self.draw
        amounts = {"brightness": 0.4, "contrast": 0.3, "saturation": 0.5, "hue": 0.2}
        options = [
            ip.grayscale(),
            ip.color_jitter(**dict(draw.sample(list(amounts.items()), draw.randint(1, 4)))),
            ip.gaussian_blur(draw.choice([0.7, (0.1, 2.0)])),
            ip.solarize(draw.choice([0, 100, 128])),
            self.erasing(),
        ]
        return draw.choice(options)

    def erasing(self):
        erasing = ip.random_erasing(self.draw.choice([0.5, 1.0]), noise=self.draw.chance(0.5))
        return self.draw.choice([ip.cutout(self.size()), erasing])

    def scaling(self):
        options = [
            ip.normalize,
            ip.normalize,
            lambda: ip.normalize(mean=0, std=1),
            lambda: ip.normalize(mean=(0.4, 0.5, 0.6), std=(0.25, 0.2, 0.3)),
            lambda: ip.normalize(dtype=self.draw.choice([jnp.bfloat16, jnp.float16])),
        ]
        return as_tokens() if self.draw.chance(0.08) else self.draw.choice(options)()

    def colorize(self):
        return ip.colorize()

    def one_hot(self):
        return ip.one_hot(NUM_CLASSES + self.draw.chance(0.3))

    def mixing(self):
        mixup, cutmix = (make(0.8, per_example=self.draw.chance(0.3)) for make in (ip.mixup, ip.cutmix))
        return self.draw.choice([mixup, cutmix, ip.one_of(mixup, cutmix), ip.maybe(cutmix)])

    def noise(self):
        return self.draw.choice([ip.add_noise(0.5), diffuse(self.draw.choice(["linear", "cosine"]), 50)])

    def function_of_image(self):
        options = [ip.map_numpy(speckle), ip.map_examples(upside_down), ip.map_batch(mirror_batch)]
        return self.draw.choices(options, [3, 1, 1])[0]

    def function_that_adds(self):
        options = [
            ip.map_numpy(measure_caption),
            ip.map_examples(ticket_for_example, name=self.draw.choice([None, "lottery"])),
            ip.map_batch(ticket_for_batch),
        ]
        return self.draw.choice(options)

    def choice(self):
        draw = self.draw

        def branch():
            start = draw.choice([ip.chain(), ip.chain(), self.flip(), ip.cutout(2)])
            ends = [self.colour, self.colour, self.policy, self.geometric, self.function_of_image]
            return ip.chain(start, self.choice() if draw.chance(0.1) else draw.choice(ends)())

        if draw.chance(0.5):
            return ip.maybe(branch(), draw.choice([0.3, 0.5, 0.8]))
        if draw.chance(0.25):
            size = self.size(self.least_resized())
            return ip.one_of(self.to_one_size(size), self.to_one_size(size))
        return ip.one_of(branch(), branch(), ip.chain(), weights=draw.choice([None, (3, 2, 1)]))

    def anything(self):
        sorts = [self.geometric, self.policy, self.colour, self.scaling, self.one_hot, self.mixing]
        return self.draw.choice([*sorts, self.colorize, self.choice, self.function_of_image])()


# The sorts of step that a chain may have, in order, each with its probability.
AUGMENTING = [
    (Steps.geometric, 0.55),
    (Steps.geometric, 0.35),
    (Steps.geometric, 0.15),
    (Steps.function_of_image, 0.05),
    (Steps.policy, 0.15),
    (Steps.choice, 0.15),
    (Steps.colour, 0.3),
    (Steps.colorize, 0.1),
]
FINISHING = [
    (Steps.anything, 0.15),
    (Steps.scaling, 0.6),
    (Steps.erasing, 0.08),
    (Steps.one_hot, 0.25),
    (Steps.mixing, 0.2),
    (Steps.anything, 0.1),
    (Steps.function_that_adds, 0.1),
    (Steps.noise, 0.1),
]


class Chain:
    """A drawn chain. The reference runs as it grows, so that most of its steps fit what reaches them.

    Attributes:
        stages: Ever longer starts of the chain, from the empty one to the whole. Each rounds pixels at most
            once more than the one before it.
        batches: What the reference gives for each stage. A chain that must be refused lacks the last.
    """

    def __init__(self, draw, data, batch):
        self.draw, self.data = draw, data
        self.stages, self.batches = [ip.chain()], [batch]

    @property
    def whole(self):
        return self.stages[-1]

    @property
    def is_refused(self):
        return len(self.batches) < len(self.stages)

    def steps(self):
        batch = self.batches[-1]
        image = batch[batch.views[0] if batch.views else "image"][0]
        return Steps(self.draw, image, self.data)

    def grow(self, stage, *, may_be_refused=False):
        """Makes `stage` the whole chain if the reference takes it, and returns whether it did."""
        try:
            self.batches.append(reference.apply(stage, self.batches[-1], done=self.whole))
        except Refused:
            # After a user's function, a loader cannot know the range of the pixels or of the labels.
            if may_be_refused and not functions_in(stage):
                self.stages.append(stage)
            return False
        self.stages.append(stage)
        return True

    def add(self, sorts):
        for sort, probability in sorts:
            if self.is_refused or not self.draw.chance(probability):
                continue
            before, transform = self.whole, sort(self.steps())
            if self.batches[-1].views and functions_in(transform) and sort is not Steps.function_that_adds:
                continue  # These functions need "image".
            fits = self.grow(ip.chain(before, transform), may_be_refused=self.draw.chance(0.15))
            if fits and isinstance(transform, ip.rand_augment):
                for count in range(2, self.draw.randint(1, 3) + 1):
                    self.grow(ip.chain(before, ip.rand_augment(count, transform.magnitude, transform.space)))

    def add_views(self, start):
        """Adds views whose chains begin with `start`'s sorts of step."""
        before, image_steps = self.whole, self.steps()
        counts = {name: self.draw.randint(1, 2) for name in ["large", "small"][: self.draw.randint(1, 2)]}
        chains = {name: ip.chain(start(image_steps)) for name in counts}

        def stage(chains):
            return ip.chain(before, ip.views(**{name: (chains[name], counts[name]) for name in counts}))

        if not self.grow(stage(chains)):
            return
        sorts = [Steps.colour, Steps.choice, Steps.policy, Steps.function_of_image, Steps.geometric]
        for sort in self.draw.sample(sorts, self.draw.randint(0, 2)):
            name = self.draw.choice(list(counts))
            steps = Steps(self.draw, self.batches[-1][name][0], self.data)
            longer = chains | {name: ip.chain(chains[name], sort(steps))}
            if self.grow(stage(longer)):
                chains = longer


def draw_chain(draw, data, batch):
    chain, has_views = Chain(draw, data, batch), draw.chance(0.12)
    if data.has_mixed_sizes or data.form == "large jpeg":
        if has_views:
            chain.add_views(lambda steps: steps.to_one_size(may_be_exact=False))
        if not chain.whole.steps:
            # These may come before the sizes are made equal. They round nothing, so they need no stage.
            start = draw.choice([ip.chain(), ip.chain(), ip.random_flip(), ip.map_numpy(speckle)])
            start = ip.chain() if batch.has_unmovable_field else start
            chain.grow(ip.chain(start, chain.steps().to_one_size()), may_be_refused=True)
    elif has_views:
        chain.add([(Steps.geometric, 0.3), (Steps.colour, 0.1)])
        if not chain.is_refused:
            chain.add_views(Steps.geometric)
    chain.add([(sort, probability / 3) for sort, probability in AUGMENTING] if has_views else AUGMENTING)
    chain.add(FINISHING)
    return chain


def classes_in(transform):
    return {type(inner) for step in transform.steps for inner in (step, *reference.steps_within(step))}


def functions_in(transform):
    return classes_in(transform) & {ip.map_numpy, ip.map_examples, ip.map_batch}


def raw_batch(stream):
    """Returns the batch at STEP as it leaves the host, and its draws."""
    return stream.raw(STEP) if isinstance(stream, ip.Loader) else stream.runner(raw=True).make(STEP)


class Case:
    """A drawn source and chain, and the paths by which the library can give its batch."""

    def __init__(self, number, folder):
        draw = Drawer(number)
        self.seed, self.is_training = number, draw.chance(0.7)
        self.data, self.streams = Data(draw, folder), {}
        # The ids and keys depend only on the source's length.
        rows, draws = raw_batch(self.new_stream(ip.from_arrays({"x": np.arange(SIZE)}), None, ONE_DEVICE))
        start = self.data.batch(np.asarray(rows["id"]), np.asarray(draws.keys))
        self.chain = draw_chain(draw, self.data, start)

    @functools.cached_property
    def source(self):
        return self.data.source()

    def new_stream(self, source, transform, sharding):
        make = ip.Loader if self.is_training else ip.eval_batches
        return make(source, ROWS, seed=self.seed, transform=transform, sharding=sharding)

    def stream(self, transform, sharding):
        if (transform, sharding) not in self.streams:
            self.streams[transform, sharding] = self.new_stream(self.source, transform, sharding)
        return self.streams[transform, sharding]

    def loaded(self, transform, sharding):
        stream = self.stream(transform, sharding)
        return stream[STEP] if self.is_training else list(stream)[STEP]

    def on_one_device(self, transform):
        return self.loaded(transform, ONE_DEVICE)

    def on_four_devices(self, transform):
        return self.loaded(transform, FOUR_DEVICES)

    def on_the_host(self, transform):
        return self.loaded(ip.chain(transform, ip.map_numpy(unchanged)), ONE_DEVICE)

    def under_jit(self, transform):
        batch, draws = raw_batch(self.stream(transform if self.needs_host(transform) else None, ONE_DEVICE))
        return jax.jit(transform)(batch, draws)

    def on_device(self, transform):
        return self.stream(transform, [ONE_DEVICE, FOUR_DEVICES][self.seed % 2]).on_device().batch(STEP)

    @property
    def works_on_device(self):
        is_plain = self.data.form in ("arrays", "store")
        return is_plain and not self.chain.is_refused and not self.needs_host(self.chain.whole)

    def needs_host(self, transform):
        return self.data.has_mixed_sizes or ip.map_numpy in functions_in(transform)

    def paths(self):
        """Returns the paths to check. Most cases leave out `under_jit` where it would repeat a program.

        The loader on four devices calls the transform under `jit` on its own raw batch. So does `under_jit`,
        unless the loader's host applies steps that `under_jit` leaves to JAX.
        """
        paths, whole = [self.on_the_host, self.on_one_device, self.on_four_devices], self.chain.whole
        _, draws = raw_batch(self.stream(whole, FOUR_DEVICES))
        if self.is_training and self.works_on_device:
            paths.append(self.on_device)
        is_repeat = self.needs_host(whole) or not draws.steps_done
        return paths if is_repeat and self.seed % 8 else [*paths, self.under_jit]

    def check(self):
        """Returns how the case agreed with the reference, or raises AssertionError."""
        if self.chain.is_refused:
            self.check_refusal()
            return "refused by both"
        outcome = "agreed end to end"
        for path in self.paths():
            try:
                if not self.check_end_to_end(path):
                    outcome = "agreed step by step"
            except BaseException as error:
                error.add_note(f"on the path {path.__name__}")
                raise
        return outcome

    def check_refusal(self):
        for sharding in (ONE_DEVICE, FOUR_DEVICES):
            with pytest.raises(ValueError):
                stream = self.stream(self.chain.whole, sharding)
                if self.source.info.is_user_object:  # Its labels are checked as they come.
                    list(stream.iterate(stop=2) if self.is_training else stream)

    def check_end_to_end(self, path):
        """Returns whether the path agrees end to end. If it does not, it must agree step by step."""
        found = jax.device_get(path(self.chain.whole))
        self.check_form(found, self.chain.batches[-1])
        try:
            check_values(found, self.chain.batches[-1])
        except AssertionError:
            try:
                self.check_step_by_step(found, lambda stage: self.start_of(path, stage))
            except AssertionError:
                if not self.chain.batches[-1].views:
                    raise
                # Each view may stop at another place on the host, which `start_of` cannot imitate.
                self.check_step_by_step(found, path)
            return False
        return True

    def check_step_by_step(self, last, run):
        """Gives the reference the path's own result for each stage, as a later one may amplify a rounding."""
        stages, batch = self.chain.stages, self.chain.batches[0]
        for done, stage in itertools.pairwise(stages):
            found = last if stage is stages[-1] else jax.device_get(run(stage))
            batch = reference.apply(stage, batch, done=done)
            self.check_form(found, batch)
            check_values(found, batch, f"after {stage}")
            batch = batch.with_fields(**{name: found[name] for name in batch.arrays()})
        assert len(stages) > 1, "the untransformed batch differs"

    def start_of(self, path, stage):
        """Runs a stage of the chain in the places where the path runs those steps of the whole chain.

        By itself the stage might run elsewhere, and so differ by a level from what the next step was given.
        """
        whole = self.chain.whole
        if path in (self.on_the_host, self.on_device):
            return path(stage)
        if path == self.under_jit and not self.needs_host(whole):
            return path(stage)
        stream = self.stream(whole, FOUR_DEVICES if path == self.on_four_devices else ONE_DEVICE)
        batch, draws = raw_batch(stream)
        count, done = len(stage.steps), len(draws.steps_done)
        reaches_jit = count > done or (count == done and stage.steps == whole.steps[:done])
        if reaches_jit and (path == self.under_jit or stream.runner().device.runs_jit):
            return jax.jit(stage)(batch, draws)
        return self.on_the_host(stage)

    def check_form(self, found, batch):
        """Checks the fields' names, shapes and dtypes, and the rows of padding."""
        expected, count = batch.arrays(), len(batch.examples)
        forms = {name: ((ROWS, *values.shape[1:]), values.dtype) for name, values in expected.items()}
        if not self.is_training:
            forms["mask"] = (ROWS,), np.dtype(bool)
        found_forms = {name: (values.shape, values.dtype) for name, values in found.items()}
        assert found_forms == forms, f"{found_forms} is not {forms}"
        if self.is_training:
            return
        assert found["mask"].tolist() == [row < count for row in range(ROWS)]
        for name, values in found.items():
            is_class_label = name == "label" and values.dtype.kind == "i" and values.size == ROWS
            if name == "id" or is_class_label:
                assert (values[count:] == -1).all(), f"the padding of {name}"
            elif name.endswith("segmentation"):
                assert (values[count:] == 255).all(), f"the padding of {name}"


def check_values(found, batch, where=""):
    """Checks the real rows. Pixels may differ by one level of 255, other floats slightly, the rest not."""
    for name, expected in batch.arrays().items():
        tolerance = batch.scales[name].level if name in batch.scales else 0
        if jnp.issubdtype(expected.dtype, jnp.floating):
            largest = max(1, np.abs(expected.astype(float)).max())
            tolerance += largest * max(1e-4, float(jnp.finfo(expected.dtype).eps))
        real = found[name][: len(expected)].astype(float)
        np.testing.assert_allclose(real, expected.astype(float), 0, tolerance, err_msg=f"{name} {where}")


@pytest.mark.parametrize("first", CASES[::CASES_IN_A_TEST])
def test_every_path_agrees_with_the_reference_or_the_chain_is_refused(first, tmp_path):
    counts = collections.Counter()
    for number in range(first, min(first + CASES_IN_A_TEST, CASES.stop)):
        case = Case(number, tmp_path / str(number))
        try:
            counts[case.check()] += 1
        except BaseException as error:
            error.add_note(f"in case {number}, of {case.data.form}: {case.chain.whole}")
            raise
    print(dict(counts))
    if len(CASES) > CASES_IN_A_TEST:
        jax.clear_caches()  # Thousands of programs would use up the memory maps.


def public_steps():
    """Returns the class of every transform that `ip` exports, whether as a class or through a function."""
    flip = ip.random_flip()
    made_by_functions = {"one_of": ip.one_of(flip), "views": ip.views(view=(flip, 1)), "chain": flip}
    classes = set()
    for name in set(ip.__all__) - {"Transform"}:
        value = getattr(ip, name)
        if inspect.isclass(value) and issubclass(value, ip.Transform):
            classes.add(value)
        elif inspect.isfunction(value) and value.__module__.startswith("input_pipeline.transforms"):
            classes.add(type(made_by_functions[name]))
    return classes


def test_every_public_transform_has_a_reference():
    # These take no pixels, so the drawn sources do not suit them. Their own tests compare the paths.
    tested_apart = {"sample_latents", "tokenize"}
    assert {each.__name__ for each in public_steps()} - reference.STEPS.keys() <= tested_apart


def test_every_step_that_has_a_reference_is_drawn(tmp_path):
    missing = set(reference.STEPS)
    for number in range(1000):
        chain = Case(number, tmp_path / str(number)).chain
        if not chain.is_refused:
            missing -= {each.__name__ for each in classes_in(chain.whole)}
        if not missing:
            break
    assert not missing

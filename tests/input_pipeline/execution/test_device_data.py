"""`Loader.on_device` gives the host's batches. test_agreement.py checks it on drawn sources and chains."""

import gc
import json
import os
import random
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import input_pipeline as ip
from benchmarks.accelerator import programs
from tests import clusters
from tests.helpers import ONE_DEVICE, assert_same, small_source
from tests.photos import write_classes

CASES = range(int(os.environ.get("INPUT_PIPELINE_CASES", "7")))
FOUR_DEVICES = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("rows",)), PartitionSpec("rows"))
AUGMENT = ip.chain(ip.random_crop(8, pad=2), ip.alternating_flip(), ip.cutout(3))

batch_at = jax.jit(lambda data, step: data.batch(step))


def draw_loader(number, sharding=None):
    """Returns a loader with a drawn source, order, batch size and seed. The orders take turns."""
    draw = random.Random(number)
    sizes = [draw.choice([1, 2, 16, 17, draw.randint(1, 300)]) for _ in range(draw.randint(2, 6))]
    source = ip.concat(*(small_source(size, seed=size) for size in sizes))

    def shares(count):
        return [draw.choice([0, 1, 1e-7, draw.random()]) for _ in range(count - 1)] + [draw.random()]

    orders = [
        {},
        {"shuffle": False},
        {"order": ip.orders.weighted(shares(len(source))[::-1])},
        {"order": ip.orders.balanced(draw.choice(["label", "part"]))},
        {"order": ip.orders.mixture(shares(len(sizes)))},
        {"order": ip.orders.staged([draw.choice([0, 50, 2**32, 10**10, 10**30]) for _ in sizes[1:]])},
        {"order": ip.orders.repeated(draw.choice([1, 3, 2**31 - 1]))},
    ]
    options = {"seed": draw.getrandbits(70), "transform": AUGMENT, "sharding": sharding}
    return ip.Loader(source, 4 * draw.choice([1, 3, 8, 250]), **options, **orders[number % len(orders)])


def draw_steps(number):
    draw = random.Random(number)
    return [0, 1, 10**9, *(draw.randrange(10 ** draw.randint(1, 9)) for _ in range(12))]


@pytest.mark.parametrize("number", CASES)
def test_a_drawn_order_gives_the_hosts_batches_and_keys(number):
    loader = draw_loader(number, [ONE_DEVICE, FOUR_DEVICES][number % 2])
    data, steps = loader.on_device(), [*draw_steps(number), 2**62 // loader.batch_size - 1]
    plans = data.plan(steps)
    for row, step in enumerate(steps):
        raw, draws = loader.raw(step)
        np.testing.assert_array_equal(plans.rows["id"][row], raw["id"])
        np.testing.assert_array_equal(plans.keys[row], draws.keys)
    assert_same(data.gather(jax.tree.map(lambda rows: rows[2], plans)), loader[10**9])


@pytest.mark.slow
@pytest.mark.parametrize("topology", [(1, 1), (1, 4), (2, 2)])
def test_drawn_orders_and_chains_agree_on_real_processes(topology, tmp_path):
    for code, output, errors in clusters.run(
        ["-m", "tests.programs.on_device", len(CASES), tmp_path], *topology
    ):
        assert code == 0, errors[-3000:]
        print(topology, outcomes := json.loads(output.splitlines()[-1]))
        assert sum(outcomes.values()) == 2 * len(CASES) and outcomes["chains that are equal"]


def test_it_works_eagerly_and_under_jit_scan_vmap_and_grad():
    loader = ip.Loader(small_source(), 16, transform=ip.chain(AUGMENT, ip.normalize()), sharding=ONE_DEVICE)
    data, start = loader.on_device(), 2**31 - 4

    @jax.jit
    def stacks(data, steps):
        return (
            jax.lax.scan(lambda _, step: (None, data.batch(step)), None, steps)[1],
            jax.lax.scan(lambda _, plan: (None, data.gather(plan)), None, data.plan(steps))[1],
            jax.vmap(data.batch)(steps),
        )

    for stack in stacks(data, start + jnp.arange(3)):
        assert_same(stack, next(loader.iterate(start, stack=3)))
    for step in (7, np.int64(10**12), jnp.uint32(2**32 - 1)):
        assert_same(data.batch(step), loader[step])
    gradient = jax.grad(lambda scale, data: (scale * data.batch(7)["image"]).max())(1.0, data)
    assert gradient == pytest.approx(float(loader[7]["image"].max()))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_has_the_loaders_sharding_on_any_mesh(axis_type):
    mesh = jax.make_mesh((2, 2), ("rows", "model"), (axis_type,) * 2, devices=jax.devices()[:4])
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    loader = ip.Loader(small_source(), 8, transform=AUGMENT, sharding=sharding)
    batches = [(batch_at(loader.on_device(), 7), loader[7])]
    data = ip.Loader(small_source(), 8, transform=AUGMENT, sharding=FOUR_DEVICES).on_device()
    with jax.set_mesh(mesh):
        if axis_type == AxisType.Explicit:
            with pytest.raises(ValueError, match="data that lies on another"):
                batch_at(data, 7)
        else:
            assert_same(batch_at(data, 7), batches[0][1])
        loader = ip.Loader(small_source(), 8, transform=AUGMENT)
        batches.append((batch_at(loader.on_device(), 7), loader[7]))
    for ours, theirs in batches:
        assert_same(ours, theirs)
        assert ours["image"].sharding.is_equivalent_to(theirs["image"].sharding, 4)


def test_it_works_in_64_bit_mode_and_leaves_text_behind():
    fields = {"big": np.arange(9) << 40, "label": np.array(list("abcabcabc")), "caption": np.array(["x"] * 9)}
    with jax.enable_x64(True):
        loader = ip.Loader(ip.from_arrays(fields), 8, order=ip.orders.balanced())
        batch = batch_at(loader.on_device(), 10**12)
        assert_same(batch, loader[10**12])
        assert batch["big"].dtype == np.int64 and batch.keys() == {"big", "label", "id"}
        data = loader.on_device()
    for call in (loader.on_device, lambda: batch_at(data, 7)):
        with pytest.raises(ValueError, match="made in 64-bit mode"):
            call()


@pytest.mark.optimized
@pytest.mark.parametrize("mixes", [False, True])
def test_the_program_has_no_data_and_moves_at_most_a_batch(mixes):
    source = small_source(20_000)
    transform = ip.chain(AUGMENT, ip.one_hot(4), ip.mixup(1.0)) if mixes else AUGMENT
    order = ip.orders.balanced() if mixes else ip.orders.weighted(np.arange(len(source)))
    loader = ip.Loader(source, 32, transform=transform, order=order, sharding=FOUR_DEVICES)
    text = batch_at.lower(loader.on_device(), 0).compile().as_text()
    assert not re.search(r"\[20000\b[^=]* constant\(", text) and "[20000,192]" in text
    assert not re.search(r"\b[suf]64\[\d", text)
    moved = 4 * programs.parse(text).collective_bytes
    assert 0 < moved <= sum(rows.nbytes for rows in loader[0].values()) if mixes else moved == 0


def test_dropped_data_frees_its_source():
    source = small_source()
    batch_at(ip.Loader(source, 8).on_device(), 0)
    source = weakref.ref(source)
    gc.collect()
    assert source() is None


class own(ip.orders.Order):
    ids: object

    def __call__(self, positions, stream):
        return self.ids(positions, len(stream.source)), positions


def test_an_order_of_ones_own_works_if_it_can_be_traced():
    def zigzag(positions, size):
        epochs, places = np.divmod(positions, size)
        return np.where(epochs % 2 == 0, places, size - 1 - places)

    loader = ip.Loader(small_source(), 16, transform=AUGMENT, order=own(zigzag), sharding=ONE_DEVICE)
    for step in (2, 10**9 + 2):
        assert_same(batch_at(loader.on_device(), step), loader[step])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"order": ip.orders.blocks()}, "for buckets and slow disks"),
        ({"order": own(lambda positions, size: np.arange(size)[positions % size])}, "cannot trace the order"),
        ({"order": own(lambda positions, size: positions % (size + 1))}, "cannot prove"),
        ({"order": own(lambda positions, size: 0)}, "integers for each position"),
        ({"transform": ip.maybe(ip.map_numpy(lambda example, _: example))}, "NumPy runs only on the host"),
    ],
)
def test_an_order_or_chain_that_cannot_work_there_is_refused(options, reason):
    with pytest.raises(ValueError, match=reason):
        ip.Loader(small_source(), 8, **options).on_device()


def test_a_source_that_cannot_work_there_is_refused(tmp_path, monkeypatch):
    mine = ip.as_source([small_source()[0]] * 3)
    for source, reason in (
        (ip.load(write_classes(tmp_path / "photos")), "its images are encoded"),
        (ip.concat(small_source(), mine), "as_source object"),
    ):
        with pytest.raises(ValueError, match=reason):
            ip.Loader(source, 8, transform=ip.resize(4)).on_device()
    mine.save(tmp_path / "store")
    loader = ip.Loader(ip.load(tmp_path / "store"), 8)
    assert loader.on_device().nbytes == loader.describe_on_device().nbytes == 3 * (192 + 4)
    monkeypatch.setattr("input_pipeline.execution.device_data.device_memory", lambda _: 500)
    with pytest.raises(ValueError, match="Select fewer examples"):
        loader.on_device()


def test_a_plan_takes_a_list_of_traced_steps_and_has_only_their_rows():
    loader = ip.Loader(small_source(), 8, sharding=ONE_DEVICE)
    data = loader.on_device()
    plan = jax.jit(lambda data, step: data.plan([step, step + 5]))(data, 7)
    assert_same(data.gather(plan.at(1)), loader[12])
    with pytest.raises(IndexError, match="has 2 steps"):
        plan.at(7)


def test_a_wrong_step_is_refused():
    data = ip.Loader(small_source(), 8).on_device()
    for call, step in [(data.batch, each) for each in (-1, 1.5, True, 2**62, [1, 2], jnp.int32(-1))] + [
        (lambda step: batch_at(data, step), 1.0),
        (data.plan, 3),
        (data.gather, 3),
        (data.plan, []),
        (lambda steps: data.gather(data.plan(steps)), [1, 2]),
    ]:
        with pytest.raises(ValueError, match="step"):
            call(step)

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from clu.data import dataset_iterator
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import input_pipeline as ip
from tests.helpers import ONE_DEVICE, assert_same, python, small_source

AUGMENT = ip.chain(ip.random_crop(8, pad=2), ip.random_flip(), ip.cutout(2))


def make_loader(source=None, **options):
    return ip.Loader(source or small_source(), **{"batch_size": 16, "transform": AUGMENT, **options})


def sharding_of(shape, spec, kind=AxisType.Auto):
    names, devices = ("data", "model")[: len(shape)], jax.devices()[: np.prod(shape)]
    return NamedSharding(jax.make_mesh(shape, names, (kind,) * len(shape), devices=devices), spec)


def pipeline_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("input_pipeline")]


@pytest.mark.slow
@pytest.mark.parametrize("num_threads", [1, 2, 8])
def test_threads_do_not_change_the_batches(num_threads):
    reference = make_loader()
    batches = list(make_loader(num_threads=num_threads).iterate(start=5, stop=45))
    assert len(batches) == 40
    for step, batch in enumerate(batches, 5):
        assert_same(batch, reference[step])


@pytest.mark.slow
@pytest.mark.parametrize(
    "sharding",
    [
        sharding_of((2,), P("data")),
        sharding_of((8,), P("data", None, None, None)),
        sharding_of((4, 2), P("data")),
        sharding_of((4, 2), P(("data", "model"))),
        sharding_of((8,), P()),
        sharding_of((4, 2), P("data"), AxisType.Explicit),
    ],
)
def test_devices_do_not_change_the_batches(sharding):
    mixing = ip.chain(AUGMENT, ip.one_hot(4), ip.mixup(0.5), ip.normalize())
    expected = jax.device_get(make_loader(sharding=ONE_DEVICE, transform=mixing)[3])
    loader = make_loader(sharding=sharding, transform=mixing)
    with jax.set_mesh(sharding.mesh):
        in_users_jit = jax.jit(mixing)(*loader.raw(3))
    for name, array in loader[3].items():
        assert array.sharding.is_equivalent_to(loader.sharding, array.ndim)
        np.testing.assert_allclose(in_users_jit[name], expected[name], atol=1e-5)
        for shard in array.addressable_shards:
            np.testing.assert_allclose(shard.data, expected[name][shard.index], atol=1e-5)


@pytest.mark.slow
def test_another_process_with_other_jax_flags_gives_the_same_batch():
    program = """
import jax
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_prng_impl", "rbg")
jax.config.update("jax_num_cpu_devices", 8)
from tests.input_pipeline.loading.test_loader import make_loader
batch = make_loader()[9]
assert batch["id"].dtype == batch["label"].dtype == "int32"
print(batch["image"].tolist())
"""
    result = python("-c", program)
    assert json.loads(result.stdout or "null") == make_loader()[9]["image"].tolist(), result.stderr


def test_an_example_keeps_its_crop_at_another_batch_size():
    def first_epoch(batch_size):
        batches = make_loader(batch_size=batch_size).iterate(stop=40 // batch_size)
        return np.concatenate([batch["image"] for batch in batches])

    np.testing.assert_array_equal(first_epoch(8), first_epoch(40))


def test_a_batch_larger_than_a_source_of_one_gets_fresh_draws():
    batch = make_loader(small_source(1))[0]
    assert batch["id"].tolist() == [0] * 16 and len(np.unique(batch["image"], axis=0)) > 12


def test_the_stream_is_endless():
    assert make_loader().steps_per_epoch == 3
    with pytest.raises(TypeError, match="endless"):
        len(make_loader())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 12}, "multiple of 8"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": None}, "seed"),
        ({"transform": ip.random_flip}, "not a transform"),
        ({"sharding": sharding_of((8,), P(None, "data"))}, "only the batch axis"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        make_loader(**options)


def test_the_position_counts_batches_consumed():
    with make_loader(num_threads=4).iterate() as batches:
        for _ in range(9):
            next(batches)
        state = json.loads(json.dumps(batches.get_state()))
    with make_loader(sharding=ONE_DEVICE).iterate(start=100) as resumed:
        next(resumed)
        resumed.set_state(state)
        assert_same(next(resumed), make_loader()[9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"batch_size": 8}, "batch_size was 16 and is now 8"),
        ({"source": small_source().select("[:50%]")}, "size .* was 40 and is now 20"),
        ({"source": small_source(seed=1)}, "digest"),
    ],
)
def test_another_streams_position_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_loader(**options).iterate().set_state(make_loader().iterate().get_state())


@pytest.mark.parametrize(("change", "message"), [({"version": 2}, "Upgrade"), ({"step": -1}, "saved step")])
def test_a_damaged_position_is_refused(change, message):
    batches = make_loader().iterate()
    with pytest.raises(ValueError, match=message):
        batches.set_state(batches.get_state() | change)


def test_the_iterator_has_clus_interface(tmp_path):
    batches = make_loader(transform=ip.normalize()).iterate(start=2)
    current = vars(dataset_iterator.DatasetIterator).keys() - {"get_next", "load"}  # CLU has replaced those
    assert all(hasattr(batches, name) for name in current if name[0] != "_")
    assert (batches.element_spec["image"].shape, batches.element_spec["image"].dtype) == (
        (16, 8, 8, 3),
        "float32",
    )
    first = next(batches)
    batches.save(tmp_path / "position")
    second = next(batches)
    batches.restore(tmp_path / "position")
    assert_same(dataset_iterator.PeekableDatasetIterator(batches).peek(), second)
    batches.reset()
    assert_same(next(batches), first)


@pytest.mark.parametrize(("size", "steps"), [(26, 2), (3, 1), (48, 2)])
def test_evaluation_counts_every_example_once(size, steps):
    forgetful = ip.map_examples(lambda example, key: {"label": example["label"]})
    one_pass = ip.eval_batches(small_source(size), batch_size=24, transform=forgetful)
    assert len(one_pass) == steps
    for _ in range(2):
        ids, mask, labels = (
            np.concatenate([batch[k] for batch in one_pass]) for k in ("id", "mask", "label")
        )
        assert ids.tolist() == list(range(size)) + [-1] * (24 * steps - size)
        assert mask.dtype == bool and (mask == (ids >= 0)).all() and (labels[size:] == -1).all()


@pytest.mark.parametrize(("fault", "seen"), [(OSError, OSError), (StopIteration, RuntimeError)])
def test_a_readers_error_arrives_at_its_step_and_can_be_retried(fault, seen):
    class Flaky(list):
        broken = True

        def __getitem__(self, index):
            if self.broken and index == bad_id:
                raise fault("bad disk")
            return {"x": index}

    bad_id = int(ip.Loader(small_source(), 8)[2]["id"][0])
    examples = Flaky(range(40))
    batches = ip.Loader(ip.as_source(examples), 8).iterate()
    next(batches), next(batches)
    with pytest.raises(seen):
        next(batches)
    examples.broken = False
    assert next(batches)["x"][0] == bad_id


def test_threads_that_share_an_iterator_get_each_batch_once():
    batches = ip.Loader(
        ip.from_arrays({"x": np.arange(4000)}), 8, shuffle=False, sharding=ONE_DEVICE
    ).iterate(stop=500)
    with ThreadPoolExecutor(4) as pool:
        firsts = pool.map(lambda _: [int(batch["x"][0]) for batch in batches], range(4))
        assert sorted(first for own in firsts for first in own) == list(range(0, 4000, 8))


def test_leaving_loops_early_leaves_no_thread():
    loader, before = make_loader(num_threads=2, sharding=ONE_DEVICE), set(pipeline_threads())
    for stream in [loader, ip.eval_batches(small_source(), 8, sharding=ONE_DEVICE)] * 100:
        for _ in stream:
            break
    assert set(pipeline_threads()) <= before


@pytest.mark.slow
def test_the_library_stands_alone_and_exits_with_a_live_iterator(tmp_path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "flax", "clu", "models", "train", "configs"]))
import input_pipeline as ip
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
from pathlib import Path
from tests.helpers import write_idx
write_idx(Path({str(tmp_path)!r}))
batches = iter(ip.recipes.classification("mnist", data_dir={str(tmp_path)!r}).train)
print(next(batches)["image"].shape)
"""
    result = python("-c", program)
    assert (result.returncode, result.stdout) == (0, "(256, 28, 28, 1)\n"), result.stderr

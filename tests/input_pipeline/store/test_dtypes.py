"""The dtypes that JAX adds to NumPy, such as bfloat16, keep every bit."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import input_pipeline as ip

DTYPES = [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4]


def numbers(dtype, shape=(24, 4, 4, 2)):
    return np.random.RandomState(0).uniform(-7, 7, shape).astype(np.float32).astype(dtype)


def assert_identical(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert np.asarray(found).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_store_gives_them_back(tmp_path, request, dtype, is_sharded):
    if is_sharded:
        request.getfixturevalue("small_shards")
    arrays = {"latent": numbers(dtype), "scale": numbers(dtype, (24,))}
    source = ip.from_arrays(arrays)
    source.save(tmp_path / "store")
    loaded = ip.load(tmp_path / "store")
    assert json.loads((tmp_path / "store/manifest.json").read_text())["version"] == 3
    assert loaded.digest == source.digest and loaded.info.fields == source.info.fields
    for name, array in arrays.items():
        assert_identical(loaded.column(name), array)
        assert_identical(ip.concat(loaded, source).column(name), np.concatenate([array, array]))


def test_every_kind_of_batch_keeps_bfloat16(server):
    latents = numbers(jnp.bfloat16)
    ip.from_arrays({"latent": jnp.asarray(latents)}).save(server.folder / "b/set")
    stored = ip.load(server.folder / "b/set")
    for source in (stored, ip.load("gs://b/set"), ip.as_source([{"latent": x} for x in latents])):
        batch = ip.Loader(source, 8)[1]
        assert_identical(batch["latent"], latents[np.asarray(batch["id"])])
    batch = jax.jit(lambda data: data.batch(1))(ip.Loader(stored, 8).on_device())
    assert_identical(batch["latent"], latents[np.asarray(batch["id"])])
    padded = next(iter(ip.eval_batches(stored, 32)))["latent"]
    assert_identical(np.asarray(padded)[:24], latents)


def test_the_same_bytes_of_another_dtype_cannot_be_joined():
    data = np.arange(8, dtype=np.uint8)
    sources = [ip.from_arrays({"x": data.view(dtype)}) for dtype in DTYPES[1:]]
    with pytest.raises(ip.DataError, match="whose fields differ"):
        ip.concat(*sources)


def test_bytes_of_no_type_are_refused(tmp_path):
    with pytest.raises(ValueError, match="A store holds numbers"):
        ip.from_arrays({"x": np.zeros(4, "V2")}).save(tmp_path / "store")

"""Small inputs in the publishers' formats, and ways to run things."""

import functools
import gzip
import io
import pickle
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import input_pipeline as ip

ROOT = Path(__file__).parents[1]
ONE_DEVICE = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])


def random_images(count, shape=(8, 8, 3), seed=0):
    return np.random.RandomState(seed).randint(1, 256, (count, *shape), np.uint8)


def small_source(count=40, shape=(8, 8, 3), seed=0):
    return ip.from_arrays({"image": random_images(count, shape, seed), "label": np.arange(count) % 4})


def transformed(transform, images, **fields):
    """The transform of every image, in their order."""
    source = ip.from_arrays({"image": images, **fields})
    return jax.device_get(
        next(iter(ip.eval_batches(source, len(images), transform=transform, sharding=ONE_DEVICE)))
    )


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def python(*args):
    return subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, cwd=ROOT, timeout=300
    )


def idx_bytes(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, *, count=100, blank=0.8, joint="-", packed=True, seed=0):
    """Writes MNIST-like files, and returns the train images."""
    folder.mkdir(parents=True, exist_ok=True)
    images = random_images(count, (28, 28), seed)
    images[np.random.RandomState(seed + 1).rand(*images.shape) < blank] = 0
    labels = (np.arange(count) % 10).astype(np.uint8)
    for prefix, size in (("train", count), ("t10k", count // 5 + 1)):
        for kind, array in (("images", images[:size]), ("labels", labels[:size])):
            name = f"{prefix}-{kind}{joint}idx{array.ndim}-ubyte{'.gz' * packed}"
            data = idx_bytes(array)
            (folder / name).write_bytes(gzip.compress(data, 1, mtime=0) if packed else data)
    return images


def cifar10_files(version, per_batch=20):
    names = [f"class{n}" for n in range(10)]
    files = {}
    for seed, batch in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        planes = random_images(per_batch, (32, 32, 3), seed).transpose(0, 3, 1, 2).reshape(per_batch, -1)
        labels = ((np.arange(per_batch) + seed) % 10).astype(np.uint8)
        if version == "binary":
            files[f"{batch}.bin"] = np.column_stack([labels, planes]).tobytes()
        else:
            files[batch] = pickle.dumps({b"data": planes, b"labels": labels.tolist()})
    if version == "binary":
        return {**files, "batches.meta.txt": "\r\n".join(names).encode()}
    return {**files, "batches.meta": pickle.dumps({"label_names": names})}


def cifar100_files(count=50):
    planes = random_images(count, (3072,))
    records = np.column_stack([np.arange(count) % 20, np.arange(count) * 2 % 100, planes]).astype(np.uint8)
    return {
        "train.bin": records.tobytes(),
        "test.bin": records[:10].tobytes(),
        "fine_label_names.txt": "\n".join(f"fine{n}" for n in range(100)).encode(),
        "coarse_label_names.txt": "\n".join(f"coarse{n}" for n in range(20)).encode(),
    }


def write_vocabulary(folder, last_text="dont stop", **ids):
    import sentencepiece  # Most programs that import this file do without it.

    folder.mkdir(exist_ok=True)
    model, texts = io.BytesIO(), iter(["a dog running", "the cats are sleeping", last_text])
    options = {"vocab_size": 30, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_writer=model, **options, **ids)
    (folder / "spiece.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def write_tar(path, files, prefix="batches/"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(prefix + name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def load_as_advised(path, *choices, **options):
    """Runs the call that each refusal prints on the line that has the next of `choices`."""
    call = functools.partial(ip.load, path, **options)
    for choice in choices:
        with pytest.raises(ip.DataError) as caught:
            call()
        (line,) = (
            line
            for line in str(caught.value).splitlines()
            if choice in line.partition(": ip.load(")[0] and ": ip.load(" in line
        )
        call = functools.partial(eval, line[line.index("ip.load(") :], {"ip": ip})
    return call()

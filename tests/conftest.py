import compileall
import gc
import logging
import os
import socket
from pathlib import Path

import fsspec
import jax
import pytest
from hypothesis import settings
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.streaming.server import serving
from tests import buckets, compiling
from tests.network import network_blocked

# For the workers, which start after this is read. Compiling makes many small allocations.
os.environ.setdefault(
    "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=4000:glibc.malloc.top_pad=67108864"
)
os.environ["EPATH_USE_TF"] = "0"  # TensorFlow's bucket client cannot be kept on the emulator
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.devnull}  # no weights, from the hub or its cache
gc.set_threshold(200_000, 50, 1000)  # importing and tracing make many objects
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own cache, and a mirror on a local port that refuses connections."""
    monkeypatch.setenv("INPUT_PIPELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "default"))
    for name, seconds in {
        "_FIRST_PAUSE_SECONDS": 0.001,
        "_MAX_PAUSE_SECONDS": 0.02,
        "PATIENCE_SECONDS": 1,
    }.items():
        monkeypatch.setattr(f"input_pipeline.io.retry.{name}", seconds)
    logging.getLogger("input_pipeline").setLevel(logging.NOTSET)  # a command that ran earlier has set it
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("INPUT_PIPELINE_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


def pytest_sessionstart(session):
    """Dozens of processes import our code. Where Python writes no bytecode, each would compile it again."""
    if not os.environ.get("PYTEST_XDIST_WORKER"):
        for package in ("input_pipeline", "models", "train"):
            compileall.compile_dir(session.config.rootpath / package, quiet=1)


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    """Puts checks on real data in the slow tier, and starts with the tests that fork.

    Those are the longest, and one worker then starts the one fork server.
    """
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not {"forked", "clusters"} & vars(item.module).keys())


def pytest_collection_finish():
    """The garbage collector would otherwise walk all of TensorFlow's objects each time."""
    gc.freeze()


def pytest_runtest_logfinish():
    """JAX's caches keep what a test traced, and later collections would walk it again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def compiler(request, tmp_path_factory, monkeypatch):
    """A test marked `optimized`, such as one about XLA's arithmetic, compiles as a user's program does."""
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root
    compiling.configure(
        quick=not request.node.get_closest_marker("optimized"), cache=str(shared / "compiled")
    )
    if compiling.IS_KNOWN_JAX:  # where only sound programs are cached
        monkeypatch.setattr("train.cpu.avoid_cached_programs", lambda: None)


@pytest.fixture
def two_devices(monkeypatch):
    """The run's one mesh, which its loaders must take too. Eight devices on two cores are slower."""
    replicated = NamedSharding(Mesh(jax.devices()[:2], ("batch",)), PartitionSpec())
    monkeypatch.setattr("train.hosts.replicated", lambda: replicated)


@pytest.fixture
def light_runs(two_devices, monkeypatch):
    """For tests of what a run refuses or records. It draws no curves, which take a third of a tiny run."""
    monkeypatch.setattr("train.reports.draw_run", lambda lines: None)


@pytest.fixture
def shallow_resnet(monkeypatch):
    """One block a stage compiles in half the time. Fine-tuning on a folder trains the whole ResNet-18."""
    monkeypatch.setattr("train.models.resnet._LAYOUTS", {18: ((1, 1, 1, 1), False)})


@pytest.fixture
def without_our_decoder(monkeypatch):
    """Every photo is then decoded by a library."""
    from tests.photos import hide_bytes_from_kernels  # Importing it starts JAX, which must be set up first.

    hide_bytes_from_kernels(monkeypatch)


@pytest.fixture
def no_network():
    with network_blocked():
        yield


@pytest.fixture(scope="session")
def cloud(tmp_path_factory):
    """One for the session, because TensorStore reads its address only once."""
    with buckets.emulator(tmp_path_factory.mktemp("cloud")) as variables:
        yield variables


@pytest.fixture
def bucket(cloud, monkeypatch):
    """A client of the emulated gs://bucket, which starts empty. Its processes reach it too."""
    for name, value in cloud.items():
        monkeypatch.setenv(name, value)
    for protocol in ("gs", "gcs"):  # fsspec has read its variables already
        monkeypatch.setitem(fsspec.config.conf, protocol, {"token": "anon"})
    files = fsspec.filesystem("gs", use_listings_cache=False)
    yield files
    for name in files.find("bucket"):
        files.rm_file(name)


@pytest.fixture(scope="session")
def s3_cloud():
    with buckets.s3_emulator() as variables:
        yield variables


@pytest.fixture
def s3_bucket(s3_cloud, monkeypatch):
    """A client of the emulated s3://bucket, which starts empty."""
    for name, value in s3_cloud.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3_cloud["AWS_ENDPOINT_URL"]})
    files = fsspec.filesystem("s3", use_listings_cache=False)
    yield files
    for name in files.find("bucket"):
        files.rm_file(name)


@pytest.fixture(params=["gs", "s3"])
def any_bucket(request):
    """The address and a client of each emulated bucket in turn."""
    return f"{request.param}://bucket", request.getfixturevalue(
        {"gs": "bucket", "s3": "s3_bucket"}[request.param]
    )


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.folder / "b"` as gs://b, as s3://b, and at `server.url`/b. It can be made unreliable."""
    with serving(tmp_path / "served") as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        for protocol in ("gs", "gcs"):
            monkeypatch.setitem(fsspec.config.conf, protocol, {"token": "anon", "endpoint_url": server.url})
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url})
        yield server


@pytest.fixture
def real_data():
    if not os.environ.get("INPUT_PIPELINE_REAL_DATA"):
        pytest.skip("INPUT_PIPELINE_REAL_DATA does not name a folder of real data")
    return Path(os.environ["INPUT_PIPELINE_REAL_DATA"])


@pytest.fixture(scope="session")
def tfds_dir(tmp_path_factory):
    """TFDS folders of MNIST, CIFAR, Pathfinder and pets. The publishers' files are in ../files."""
    from tests import tfds_folders

    root = tmp_path_factory.mktemp("ecosystem")
    tfds_folders.write_known(root / "files", root / "tfds")
    tfds_folders.write_pets(root / "tfds")
    tfds_folders.write_pathfinder(root / "tfds")
    return root / "tfds"

import jax
import numpy as np

import input_pipeline as ip
from input_pipeline.execution.device import Placement
from input_pipeline.orders.order import Sampler, Stream, shuffled
from tests.helpers import ONE_DEVICE, assert_same, small_source


def test_256_hosts_cover_each_batch_once_and_plan_only_their_share():
    class Device:
        platform = "tpu"

    devices, batch_size = [Device() for _ in range(1024)], 8192

    class HostView(jax.sharding.Sharding):
        """A host's four chips lie apart in the mesh."""

        def __init__(self, host):
            super().__init__()
            self.host = host

        device_set = frozenset(devices)

        def shard_shape(self, shape):
            return (shape[0] // len(devices),)

        def addressable_devices_indices_map(self, _):
            return {devices[n]: (slice(8 * n, 8 * n + 8),) for n in range(self.host, len(devices), 256)}

    asked = []

    class Watched(shuffled):
        def __call__(self, positions, stream):
            asked.append(positions)
            return super().__call__(positions, stream)

    def plan(rows):
        return Sampler(Watched(), Stream(range(1_281_167), batch_size, 0), rows).plan(range(156, 157))

    whole, covered = plan(np.arange(batch_size)), np.zeros(batch_size, int)  # it spans two epochs
    for host in range(256):
        part = plan(rows := Placement(HostView(host), batch_size).rows)
        assert (part.rows["id"] == whole.rows["id"][rows]).all() and (part.keys == whole.keys[rows]).all()
        assert np.isin(asked.pop() % batch_size, rows).all() and len(rows) == batch_size // 256
        covered[rows] += 1
    assert (covered == 1).all()


def test_without_jaxs_private_shortcut_batches_are_the_same_and_the_log_says_why(monkeypatch, caplog):
    wanted = ip.Loader(small_source(), 8, sharding=ONE_DEVICE)[0]
    assert not caplog.records

    class WithoutShortcut:
        def __getattr__(self, name):
            if name == "_src":
                raise AttributeError(name)
            return getattr(jax, name)

    monkeypatch.setattr("input_pipeline.execution.device.jax", WithoutShortcut())
    assert_same(ip.Loader(small_source(), 8, sharding=ONE_DEVICE)[0], wanted)
    assert caplog.text.count("small batches are slower") == 1

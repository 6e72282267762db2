"""Measures photos a second on this host, from one thread to all of its cores."""

import time

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import input_pipeline as ip
from input_pipeline.io.resources import usable_cores

_LEAST_BATCHES = 3


def photo_rates(source: ip.Source, batch_size: int, seconds: float) -> dict[int, float]:
    """Returns the rate of ImageNet's training crop, as far as uint8 on the devices, by thread count."""
    here = NamedSharding(Mesh(jax.local_devices(), ("batch",)), PartitionSpec("batch"))
    crop = ip.chain(ip.random_resized_crop(224, antialias=False), ip.random_flip())
    cores, rates = usable_cores(), {}
    for threads in sorted({*(1 << power for power in range(cores.bit_length())), cores}):
        loader = ip.Loader(source, batch_size, transform=crop, sharding=here, num_threads=threads)
        loader.raw(0)
        # The clock starts with the threads, so no batch is counted that was made before it.
        start = time.perf_counter()
        with loader.iterate(1, raw=True) as batches:
            for count, batch in enumerate(batches, 1):
                jax.block_until_ready(batch)
                if (elapsed := time.perf_counter() - start) >= seconds and count >= _LEAST_BATCHES:
                    break
        rates[threads] = count * batch_size / elapsed
    return rates

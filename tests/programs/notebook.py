"""One process of a test cluster. Only the second shows a loader, and then both make a batch."""

import sys

import jax

from tests import clusters

if __name__ == "__main__":
    clusters.join(sys.argv[1:])

    import input_pipeline as ip
    from tests.helpers import small_source

    loader = ip.Loader(small_source(), 32, transform=ip.chain(ip.one_hot(4), ip.mixup(1.0)))
    if jax.process_index() == 1:
        print(loader._repr_html_().count("<img"), "images")
    jax.block_until_ready(loader[0])

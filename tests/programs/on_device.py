"""One process of a test cluster. It checks `on_device` against the host, for drawn orders and chains."""

import collections
import itertools
import json
import sys
from pathlib import Path

import jax
import numpy as np

from tests import clusters


def check(count, folder):
    import input_pipeline as ip
    from tests.input_pipeline.execution.test_agreement import ROWS, Case
    from tests.input_pipeline.execution.test_device_data import batch_at, draw_loader, draw_steps
    from train.hosts import to_host

    def are_close(first, second):
        assert first.keys() == second.keys()
        pairs = ((first[name].astype(float), second[name].astype(float)) for name in first)
        return all(np.allclose(a, b, rtol=1e-5, atol=1e-5) for a, b in pairs)

    outcomes = collections.Counter()
    for number in range(count):
        loader = draw_loader(number)
        data = loader.on_device()
        for step in draw_steps(number):
            np.testing.assert_equal(to_host(batch_at(data, step)), to_host(loader[step]))
        outcomes["orders"] += 1

    cases = (Case(number, Path(folder, f"{jax.process_index()}-{number}")) for number in itertools.count())
    for case in itertools.islice((case for case in cases if case.works_on_device), count):
        chain, outcome = case.chain.whole, "chains that are equal"
        loader, plain = (
            ip.Loader(case.source, ROWS, seed=case.seed, transform=each) for each in (chain, None)
        )
        data = loader.on_device()
        for step in draw_steps(case.seed)[1:4]:
            found = to_host(batch_at(data, step))
            if not are_close(found, to_host(loader[step])):
                # The host's kernels round in their own way, which test_agreement.py bounds.
                assert loader.runner().host.operations[1:], chain
                assert are_close(found, to_host(jax.jit(chain)(*plain.raw(step)))), chain
                outcome = "chains that the kernels round differently"
        outcomes[outcome] += 1
    return outcomes


if __name__ == "__main__":
    count, folder, *flags = sys.argv[1:]
    clusters.join(flags)
    print(json.dumps(check(int(count), folder)))

"""The sampler's next block is planned ahead, which changes no batch and cannot hang."""

import gc
import threading

import pytest

import input_pipeline as ip
from input_pipeline.orders.order import Sampler
from tests.helpers import ONE_DEVICE, assert_same, random_images

STEPS_PER_BLOCK, BATCH_SIZE = 64, 4


def make_loader(**options):
    source = ip.from_arrays({"image": random_images(50, (8, 8, 3))})
    transform = ip.chain(ip.random_crop(8, pad=2), ip.random_flip())
    return ip.Loader(source, BATCH_SIZE, transform=transform, sharding=ONE_DEVICE, **options)


@pytest.fixture(params=[1, 2], ids=["single steps", "bursts"])
def block_length(request, monkeypatch):
    monkeypatch.setattr("input_pipeline.orders.order._ROWS_PER_BLOCK", STEPS_PER_BLOCK * BATCH_SIZE)
    monkeypatch.setattr("input_pipeline.orders.order._MULTI_STEP_BLOCK_FACTOR", 2)
    monkeypatch.setattr("input_pipeline.execution.prefetch._STEPS_PER_BURST", request.param)
    return STEPS_PER_BLOCK * request.param


def test_the_next_block_is_planned_before_it_is_needed(block_length, monkeypatch):
    plan_block, is_planned = Sampler._plan_block, threading.Event()

    def watched(sampler, block):
        if block == range(block_length, 2 * block_length):
            is_planned.set()
        return plan_block(sampler, block)

    monkeypatch.setattr(Sampler, "_plan_block", watched)
    with make_loader().iterate() as batches:
        for _ in range(block_length // 2):
            next(batches)
        assert is_planned.wait(60)


def test_planning_ahead_changes_no_batch(block_length):
    other = make_loader()
    for step, batch in enumerate(make_loader().iterate(0, 2 * block_length + 3)):
        assert_same(batch, other[step])


def test_an_orders_error_in_the_next_block_is_raised_only_there(block_length):
    class limited(ip.orders.Order):
        def __call__(self, positions, stream):
            if positions.max() >= STEPS_PER_BLOCK * BATCH_SIZE:
                raise ValueError("The order has ended.")
            return positions % 50, positions // 50

    with make_loader(order=limited()).iterate() as batches:
        for _ in range(STEPS_PER_BLOCK):
            next(batches)
        with pytest.raises(ValueError, match="The order has ended"):
            next(batches)


def test_collecting_an_iterator_does_not_wait_for_threads_that_need_a_lock(block_length):
    loader = make_loader()
    sampler = loader.runner().sampler
    batches = loader.iterate()
    next(batches)
    cycle = [batches]
    cycle.append(cycle)
    pool, has_started = batches._prefetcher._pool, threading.Event()

    def plan_another_block():
        has_started.set()
        return sampler.plan(range(9 * block_length, 9 * block_length + 1))

    with sampler._lock:
        waiting = pool.submit(plan_another_block)
        assert has_started.wait(60)
        del batches, cycle
        collector = threading.Thread(target=gc.collect, daemon=True)
        collector.start()
        collector.join(60)
        assert not collector.is_alive()
    assert len(waiting.result(60).keys) == BATCH_SIZE

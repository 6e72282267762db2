"""One process that reads a store, and prints what it measured as JSON."""

import argparse
import hashlib
import json
import time
from collections.abc import Callable

import jax
import numpy as np

import input_pipeline as ip
from benchmarks.runner import peak_bytes

ORDERS = ("default", "blocks", "balanced", "weighted", "mixture", "repeated", "unshuffled")


def _loader(args: argparse.Namespace) -> ip.Loader:
    source = ip.load(args.address, cache_limit=args.cache_limit)
    if args.order == "mixture":
        source = ip.concat(source.select("[:10%]"), source.select("[10%:]"))
    orders: dict[str, Callable[[], ip.orders.Order]] = {
        "blocks": ip.orders.blocks,
        "balanced": ip.orders.balanced,
        "weighted": lambda: ip.orders.weighted(np.arange(len(source)) % 7),
        "mixture": lambda: ip.orders.mixture([0.5, 0.5]),
        "repeated": lambda: ip.orders.repeated(3),
    }
    order = orders[args.order]() if args.order in orders else None
    photos = ip.chain(ip.random_resized_crop(224, antialias=False), ip.random_flip())
    transform = photos if source.info.encoded else ip.one_hot(source.info.num_classes or 0)
    is_shuffled = args.order != "unshuffled"
    return ip.Loader(source, args.batch_size, transform=transform, order=order, shuffle=is_shuffled)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("address")
    parser.add_argument("--order", choices=ORDERS, default="default")
    parser.add_argument("--cache-limit", type=float)
    for name, default in {"batch-size": 256, "start": 0, "steps": 1, "host": 0, "hosts": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--coordinator")
    parser.add_argument("--fingerprint", action="store_true")
    args = parser.parse_args()
    if args.hosts > 1:
        jax.distributed.initialize(
            args.coordinator, args.hosts, args.host, cluster_detection_method="deactivate"
        )
    began, hasher = time.perf_counter(), hashlib.sha256()
    for number, batch in enumerate(_loader(args).iterate(args.start, args.start + args.steps)):
        for name in sorted(batch) if args.fingerprint else ():
            hasher.update(np.asarray(batch[name].addressable_data(0)).data)
        if not number:
            first, cpu = time.perf_counter(), time.process_time()
    rest, peak = (args.steps - 1) * args.batch_size, peak_bytes()
    figures = {
        "rate": rest / (time.perf_counter() - first),
        "cpu": (time.process_time() - cpu) / max(rest, 1),
    }
    print(json.dumps({"first": first - began, "memory": peak, "fingerprint": hasher.hexdigest(), **figures}))


if __name__ == "__main__":
    main()

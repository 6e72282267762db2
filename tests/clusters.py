"""Real processes that join one another on 127.0.0.1."""

import contextlib
import socket

from tests.forks import Fork
from train import cluster


@contextlib.contextmanager
def started(command, processes, devices=1, *, extra=lambda index: []):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    running = []
    try:
        for index in range(processes):
            flags = [
                f"--coordinator_address={address}",
                f"--num_processes={processes}",
                f"--process_id={index}",
            ]
            arguments = [*command, *extra(index), *(flags if processes > 1 else [])]
            running.append(Fork(arguments, devices=devices))
        yield running
    finally:
        for process in running:
            process.kill()


def join(flags):
    """Joins the cluster from inside a test program, given the flags that `started` has added, if any."""
    if flags:
        address, count, index = (flag.partition("=")[2] for flag in flags)
        cluster.join(address, int(count), int(index))


def ended(running):
    """Each process's (exit code, output, errors)."""
    results = [process.ended() for process in running]
    return [(each.returncode, each.stdout, each.stderr) for each in results]


def run(command, processes, devices=1, **options):
    with started(command, processes, devices, **options) as running:
        return ended(running)

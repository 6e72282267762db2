"""Real processes that join one another on 127.0.0.1."""

import contextlib
import os
import socket
import subprocess
import sys
import threading

from tests.helpers import ROOT

_LONGEST_SECONDS = 420  # so that a deadlock fails a test instead of hanging it


@contextlib.contextmanager
def started(command, processes, devices=1, *, extra=lambda index: []):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if "_proxy" not in k.lower()}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # with JAX 0.12, CPU processes hang on its programs
    environment["JAX_NUM_CPU_DEVICES"] = str(devices)
    running = []
    watchdog = threading.Timer(_LONGEST_SECONDS, lambda: [process.kill() for process in running])
    watchdog.start()
    try:
        for index in range(processes):
            flags = [
                f"--coordinator_address={address}",
                f"--num_processes={processes}",
                f"--process_id={index}",
            ]
            arguments = [sys.executable, *map(str, command), *extra(index), *flags * (processes > 1)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            running.append(subprocess.Popen(arguments, cwd=ROOT, env=environment, **pipes))
        yield running
    finally:
        watchdog.cancel()
        for process in running:
            process.kill()
            process.wait()


def ended(running):
    """Each process's (exit code, output, errors)."""
    outputs = [process.communicate() for process in running]
    return [(process.returncode, *output) for process, output in zip(running, outputs, strict=True)]


def run(command, processes, devices=1, **options):
    with started(command, processes, devices, **options) as running:
        return ended(running)


def wait_for(process, start):
    seen = []
    for line in process.stderr:
        seen.append(line)
        if line.startswith(start):
            return
    raise AssertionError("".join(seen))

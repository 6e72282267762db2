"""`python -m ...` as a real process, but forked from one that has imported the slow libraries already.

`train`, `models` and `configs` are not imported ahead, and no JAX backend is started. TensorFlow
cannot be imported there, nor can the modules that are named `without`.
"""

import atexit
import contextlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from tests import compiling

ROOT = Path(__file__).parents[1]
_LONGEST_SECONDS = 420  # so that a deadlock fails a test instead of hanging it

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.slow_libraries", __name__])


class Fork:
    def __init__(self, arguments, *, cwd=ROOT, devices=1, without=()):
        (out, their_out), (errors, their_errors) = _CONTEXT.Pipe(False), _CONTEXT.Pipe(False)
        environment = {k: v for k, v in os.environ.items() if "_proxy" not in k.lower() or k == "no_proxy"}
        cache = jax.config.values["jax_compilation_cache_dir"]
        settings = list(map(str, arguments)), str(cwd), environment, devices, cache, without
        self._process = _CONTEXT.Process(target=_run, args=(*settings, their_out, their_errors))
        with contextlib.chdir(ROOT):  # Started elsewhere, the server would silently skip its preloads.
            self._process.start()
        self.stdout, self.stderr = (open(os.dup(each.fileno())) for each in (out, errors))  # noqa: PTH123, SIM115
        for each in (out, their_out, errors, their_errors):
            each.close()

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def is_alive(self):
        return self._process.is_alive()

    def kill(self):
        self._process.kill()
        self._process.join()

    def ended(self):
        with self.stdout, self.stderr, ThreadPoolExecutor(1) as pool:
            output, errors = pool.submit(self.stdout.read), self.stderr.read()
            self._process.join()
            return subprocess.CompletedProcess([], self._process.exitcode, output.result(), errors)

    def wait_for(self, start):
        seen = []
        for line in self.stderr:
            seen.append(line)
            if line.startswith(start):
                return
        raise AssertionError("".join(seen))


def forked(*arguments, **options):
    return Fork(arguments, **options).ended()


def _run(arguments, cwd, environment, devices, cache, without, *pipes):
    signal.alarm(_LONGEST_SECONDS)
    for number, pipe in enumerate(pipes, 1):
        os.dup2(pipe.fileno(), number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    assert "tests.slow_libraries" in sys.modules  # which blocks TensorFlow, and so TFDS's downloads
    assert not sys.modules.keys() & set(without)
    sys.modules.update(dict.fromkeys(without))
    jax.config.update("jax_num_cpu_devices", devices)
    compiling.configure(quick=True, cache=cache)
    flag, module, *rest = arguments
    assert flag == "-m"
    sys.argv, sys.path[:0] = [module, *rest], [cwd]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # which multiprocessing skips
        jax.distributed.shutdown()  # one of those, which newer Pythons forget at a fork

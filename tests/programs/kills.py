"""Kills forked children part-way through a job, at 50 seeded points, and checks what they leave."""

import itertools
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

KILLS = 50


def in_child(job, *arguments):
    """Returns the exit code. No JAX backend has started, so forking is safe."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        job(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def preparing(data_dir):
    """Each point is a line of the code that writes a store, or one of its calls to delete files."""
    import input_pipeline as ip

    def load(kill_at=None):
        lines = itertools.count()

        def trace(frame, *_):
            name = frame.f_code.co_qualname
            if (
                name.startswith(("write_", "_Writer", "_rmtree", "put_in", "remove_"))
                or name == "open_or_prepare"
            ):
                return die() if next(lines) == kill_at else trace

        sys.settrace(trace)
        source = ip.load("mnist", data_dir=data_dir)
        sys.settrace(None)
        return source, next(lines)

    def spoil(rebuild):
        if rebuild:
            for file in Path(data_dir).iterdir():
                os.utime(file, (0, generator.randrange(10**9)))
        else:
            shutil.rmtree(os.environ["INPUT_PIPELINE_CACHE"])

    generator, expected = random.Random(0), load()[0][:]
    for rebuild in (False, True):
        spoil(rebuild)
        for point in generator.sample(range(load()[1]), KILLS // 2):
            spoil(rebuild)
            assert in_child(load, point) == -signal.SIGKILL
            assert all((values == expected[name]).all() for name, values in load()[0][:].items())
            print(point)


def checkpointing(folder):
    """Each point is a time into a run of saves that also deletes old checkpoints."""
    import jax
    import numpy as np

    from train.checkpoints import Checkpoints
    from train.state import State

    def state_at(step):
        return jax.device_put(State(np.int32(step), *({"x": np.full(1000, step + n)} for n in range(3))))

    def resume(delay):
        checkpoints, step = Checkpoints(Path(folder)), 0
        if restored := checkpoints.restore(like=state_at(0)):
            step = restored[1]["step"]
            assert jax.tree.all(jax.tree.map(np.array_equal, restored[0], state_at(step)))
        assert step >= int(saved.read_text())
        seconds = 0
        for count in itertools.count(1):
            if count == 2:  # the first save is slow, and proves that this run works
                threading.Timer(delay * seconds, die).start()
            start = time.perf_counter()
            checkpoints.save(step + count, state_at(step + count), {"step": step + count})
            checkpoints.wait()
            seconds = time.perf_counter() - start
            saved.with_suffix(".new").write_text(str(step + count))
            saved.with_suffix(".new").replace(saved)

    (saved := Path(folder, "saved")).write_text("0")
    for point in random.Random(0).sample(range(1000), KILLS):
        assert in_child(resume, point / 1000) == -signal.SIGKILL
        print(point)


if __name__ == "__main__":
    {"preparing": preparing, "checkpointing": checkpointing}[sys.argv[1]](sys.argv[2])

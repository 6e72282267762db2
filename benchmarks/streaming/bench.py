"""Running readers against the server, each in a fresh process with an empty cache."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import input_pipeline as ip
from benchmarks.streaming.server import Server

BATCH_SIZE, READER = 256, (sys.executable, "-m", "benchmarks.streaming.reader")

Figures = dict[str, Any]


class Bench:
    """The store `photos` lies in the server's bucket `b`."""

    def __init__(self, server: Server, scratch: Path) -> None:
        self.server, self._caches, self.local = server, scratch / "caches", server.folder / "b/photos"
        self.bytes, self.size = _bytes_in(self.local), len(ip.load(self.local))
        self.limit, self.epoch, self.most_disk = self.bytes // 10, -(-self.size // BATCH_SIZE), 0

    def run(self, *commands: Sequence[object], store: str = "photos") -> list[Figures]:
        """All at once, each with its own cache. `store` is read first, so that no disk is timed."""
        for file in filter(Path.is_file, self.local.with_name(store).rglob("*")):
            with file.open("rb") as handle:
                while handle.read(1 << 20):
                    pass
        shutil.rmtree(self._caches, ignore_errors=True)
        self.server.counts.clear()
        self.server.sent.clear()
        variables = os.environ | self.server.variables
        started = [
            subprocess.Popen(
                list(map(str, command)),
                env=variables | {"INPUT_PIPELINE_CACHE": str(self._caches / str(number))},
                stdout=subprocess.PIPE,
                text=True,
            )
            for number, command in enumerate(commands)
        ]
        with _watching(self._caches / "0") as sizes:
            outputs = [process.communicate()[0] for process in started]
        if any(process.returncode for process in started):
            raise ChildProcessError(f"This failed: {commands}")
        common = {"disk": max(sizes), **self.server.counts}
        found = [
            json.loads([x for x in text.splitlines() if x.startswith("{")][-1]) | common for text in outputs
        ]
        print(*commands[0][2:], found[0], file=sys.stderr)
        return found

    def streamed(self, *flags: object, store: str = "photos", scheme: str = "gs") -> list[object]:
        return [*READER, f"{scheme}://b/{store}", f"--cache-limit={self.limit}", *flags]

    def one(self, *flags: object, scheme: str | None = "gs") -> Figures:
        """Runs one reader. Without a `scheme`, it reads the store from the disk."""
        (figures,) = self.run(
            self.streamed(*flags, scheme=scheme) if scheme else [*READER, self.local, *flags]
        )
        self.most_disk = max(self.most_disk, figures["disk"])
        return figures


def _bytes_in(folder: Path) -> int:
    size = 0
    for parent, folders, files in os.walk(folder):
        for name in [*folders, *files]:
            with contextlib.suppress(FileNotFoundError):
                size += max((status := Path(parent, name).stat()).st_size, status.st_blocks * 512)
    return size


@contextlib.contextmanager
def _watching(folder: Path) -> Iterator[list[int]]:
    sizes, over = [0], threading.Event()

    def watch() -> None:
        while not over.wait(0.2):
            sizes.append(_bytes_in(folder))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        over.set()
        thread.join()
        sizes.append(_bytes_in(folder))

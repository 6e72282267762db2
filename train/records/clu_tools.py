"""CLU's writers and periodic actions, without the TensorFlow that CLU imports for its `SummaryWriter`."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

__all__ = ["metric_writers", "periodic_actions", "profiler"]


class _Deferred(ModuleType):
    """Imports the real module when it is first used, so that a user's own `SummaryWriter` still works."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # the import system's questions are no use of it
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def _deferring(*names: str) -> Iterator[None]:
    before = {name: sys.modules[name] for name in names if name in sys.modules}
    sys.modules.update({name: before.get(name) or _Deferred(name) for name in names})
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
        sys.modules.update(before)


with _deferring("tensorflow", "tensorboard.plugins.hparams.api"):
    from clu import metric_writers, periodic_actions, profiler

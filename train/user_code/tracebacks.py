"""Tells an error in the user's code, which keeps its traceback, from one of ours, which gets a line."""

import traceback
from collections.abc import Collection
from pathlib import Path
from types import FrameType
from typing import Any

from train.user_code.sources import is_users_file


def if_the_users(error: BaseException, config: Any = None) -> str | None:
    """Returns the traceback, if the error passed through their code. `config` may name their package."""
    paths = [str(config.get(name)) for name in ("task", "model")] if config else []
    packages = {path.partition(":")[0].partition(".")[0] for path in paths if ":" in path} - {"train"}
    cause: BaseException | None = error
    while cause:
        frames = (frame for frame, _ in traceback.walk_tb(cause.__traceback__))
        if isinstance(cause, SyntaxError) or any(_is_the_users(frame, packages) for frame in frames):
            return "".join(traceback.format_exception(cause)).rstrip()
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return None


def _is_the_users(frame: FrameType, packages: Collection[str]) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in packages or is_users_file(Path(frame.f_code.co_filename).resolve())

"""Telling an error in a user's code, which keeps its traceback, from one of ours, which gets a line."""

import sysconfig
import traceback
from collections.abc import Collection
from pathlib import Path
from types import FrameType
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]
_OURS = [_ROOT / name for name in ("train", "input_pipeline", "models", "configs")]


def if_the_users(error: BaseException, config: Any = None) -> str | None:
    """The traceback, if the error passed through their code. `config` may name an installed package."""
    named = {
        str(config.get(name)).partition(":")[0].partition(".")[0] for name in ("task", "model") if config
    }
    cause: BaseException | None = error
    while cause:
        frames = (frame for frame, _ in traceback.walk_tb(cause.__traceback__))
        if isinstance(cause, SyntaxError) or any(_is_the_users(frame, named) for frame in frames):
            return "".join(traceback.format_exception(cause)).rstrip()
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return None


def _is_the_users(frame: FrameType, packages: Collection[str]) -> bool:
    file = Path(frame.f_code.co_filename).resolve()
    if not file.is_file() or any(map(file.is_relative_to, _OURS)):
        return False
    if {"site-packages", "dist-packages"} & set(file.parts):
        return frame.f_globals.get("__name__", "").partition(".")[0] in packages
    return not file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())

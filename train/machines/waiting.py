"""Saying what a long wait is for."""

import logging
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from train.machines import hosts

_SECONDS_UNANNOUNCED = 10
_T = TypeVar("_T")

_log = logging.getLogger(__name__)


def counted(items: Iterable[_T], what: str) -> Iterable[_T]:
    """Once they have taken a while, a bar shows on the first process's terminal, unless the log is quiet."""
    is_wanted = hosts.is_first() and _log.isEnabledFor(logging.INFO)
    form = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
    options = {"leave": False, "dynamic_ncols": True, "disable": None if is_wanted else True}
    return tqdm(items, what, bar_format=form, delay=_SECONDS_UNANNOUNCED, **options)

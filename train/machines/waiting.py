"""Saying what a long wait is for."""

import logging
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

from train.machines import hosts

_SECONDS_UNANNOUNCED = 10
_T = TypeVar("_T")

_log = logging.getLogger(__name__)


def bar(**options: Any) -> tqdm:
    """It shows on the first process's terminal only, and not if the log is quiet."""
    is_wanted = hosts.is_first() and _log.isEnabledFor(logging.INFO)
    return tqdm(leave=False, dynamic_ncols=True, disable=None if is_wanted else True, **options)


def counted(items: Iterable[_T], what: str) -> Iterable[_T]:
    """With a bar, once they have taken a while."""
    form = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
    return bar(iterable=items, desc=what, bar_format=form, delay=_SECONDS_UNANNOUNCED)

"""Finds the examples in the manual's pages, so that the tests and check_install.py can run them."""

import re
import shlex
from typing import NamedTuple

from scripts.environments import CHECKOUT

_BLOCK = re.compile(r"^```(python|sh)\n(?:# (\w+\.py)\n)?((?s:.*?))^```", re.MULTILINE)


class Example(NamedTuple):
    """A block of code that readers are meant to run as it is. Blocks in other languages are not examples.

    Attributes:
        language: "python" or "sh".
        file: The name to save it under, if its first line is a comment with a file's name. Otherwise "".
        code: Its text.
    """

    language: str
    file: str
    code: str

    def commands(self) -> list[list[str]]:
        """Returns the arguments of each command in a shell block."""
        return [shlex.split(line, comments=True) for line in self.code.replace("\\\n", "").splitlines()]


def examples(page: str) -> list[Example]:
    """Returns a page's examples in order, given its path in the checkout."""
    return [Example(*found) for found in _BLOCK.findall((CHECKOUT / page).read_text(encoding="utf-8"))]

"""A way to wake a thread that needs none of Python's locks."""

import os
import weakref


class Pipe:
    """It closes when it is dropped, so its numbers never pass to another file while a thread holds it."""

    def __init__(self) -> None:
        self.exit, self.entrance = os.pipe()
        for end in (self.exit, self.entrance):
            weakref.finalize(self, os.close, end).atexit = False

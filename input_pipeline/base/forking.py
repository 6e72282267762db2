"""Telling that this process is a fork, which has its parent's objects but none of their threads."""

import os

SPAWN_INSTEAD = "Start processes with multiprocessing's 'spawn', and pass them the loader."

# This process's own. Reading it costs a small batch less than asking the system does.
process_id = os.getpid()


def _update() -> None:
    global process_id
    process_id = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_update)

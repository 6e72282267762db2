"""Blocks this process's network. It does not start JAX, so conftest.py can import it."""

import contextlib
import socket

import pytest


@contextlib.contextmanager
def network_blocked():
    """Fails if anything inside tries to connect, even if it recovers from the error."""
    attempts = []

    def refuse(*address):
        attempts.append(address)
        raise OSError("the test blocks the network")

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
            patch.setattr(owner, name, refuse)
        yield
    assert not attempts

"""Asking the kernel for a mapped file's pages, which Python's own call does holding its lock."""

import mmap

import numpy as np
from numpy import ndarray

from input_pipeline.native.compiler import (
    add_atomically,
    address,
    array_at,
    c_function,
    compiled,
    copy_bytes,
    operation,
    take,
    zeros,
)

# How a crew shares a job. Its address goes down a pipe once for each thread that should help.


# A job is these numbers.
_NEXT, _COUNT, _HELPERS, _FINISHED, _ENTRY, _WORDS, _WORD_COUNT, _RAISED, _RAISED_COUNT, _LENGTH = range(10)
_MOST_AT_ONCE = 64  # a pipe never splits a write of 512 bytes
_MOST_WORDS = 32

_read, _write = c_function("read"), c_function("write")
_new_lock, _free_lock = c_function("PyThread_allocate_lock"), c_function("PyThread_free_lock")
_acquire, _release = c_function("PyThread_acquire_lock"), c_function("PyThread_release_lock")
_call = operation(
    "call_entry",
    "*entry, answer, words",
    """%error = add i64 %answer, 8
    %status = call i32 %entry(i64 %answer, i64 %error, i64 %words)
    %result = zext i32 %status to i64""",
)


@compiled
def share(pipe: int, helpers: int, entry: int, words: ndarray, raised: ndarray, scratch: ndarray) -> int:
    """Returns how many of `raised` it filled. Ctrl-C waits for it, so nothing is freed under a helper."""
    job, scratch = zeros(scratch, _LENGTH, np.int64)
    calls, scratch = take(scratch, _MOST_AT_ONCE, np.int64)
    finished = _new_lock()
    if len(words) > _MOST_WORDS or not finished:
        raise MemoryError
    job[_COUNT], job[_HELPERS], job[_FINISHED], job[_ENTRY] = len(raised), helpers, finished, entry
    job[_WORDS], job[_WORD_COUNT], job[_RAISED] = address(words), len(words), address(raised)
    calls.fill(address(job))
    _acquire(finished, 1)
    while helpers:  # a signal may cut a write short, before it begins
        helpers -= max(_write(pipe, calls, 8 * min(helpers, _MOST_AT_ONCE)), 0) // 8
    _acquire(finished, 1)
    _release(finished)
    _free_lock(finished)
    return job[_RAISED_COUNT]


@compiled
def serve(pipe: int, own: ndarray, workspace: int) -> None:
    """Until the address 0 comes; the pipe must stay open. Each call gets the array object `workspace`."""
    words, own = take(own, 2 + _MOST_WORDS, np.int64)
    answer, own = take(own, 2, np.int64)
    while True:
        if _read(pipe, answer, 8) > 0:  # a signal may cut it short
            if not answer[0]:
                return
            _help(array_at(answer[0], _LENGTH, np.int64), workspace, words, answer)


@compiled
def _help(job: ndarray, workspace: int, words: ndarray, answer: ndarray) -> None:
    copy_bytes(words[2:], job[_WORDS], 8 * job[_WORD_COUNT])
    raised, finished = array_at(job[_RAISED], job[_COUNT], np.int64), job[_FINISHED]
    words[0], words[1] = workspace, add_atomically(job[_NEXT:], 1)
    while words[1] < len(raised):
        if _call(job[_ENTRY], answer, words):
            raised[add_atomically(job[_RAISED_COUNT:], 1)] = words[1]
        words[1] = add_atomically(job[_NEXT:], 1)
    if add_atomically(job[_HELPERS:], -1) == 1:
        _release(finished)


# Asking the kernel for a mapped file's pages, which Python's own call does holding its lock.


_BYTES_PER_REQUEST = 128 << 10  # Linux may cut a longer one short

_advise = c_function("madvise")


@compiled
def ask_for(data: ndarray, starts: ndarray, stops: ndarray) -> int:
    """Each span starts at a page. It gives how many bytes the kernel agreed to."""
    agreed = 0
    for n in range(len(starts)):
        for at in range(max(starts[n], 0), stops[n], _BYTES_PER_REQUEST):
            length = min(stops[n] - at, _BYTES_PER_REQUEST)
            agreed += length * (np.int32(_advise(address(data) + at, length, mmap.MADV_WILLNEED)) == 0)
    return agreed

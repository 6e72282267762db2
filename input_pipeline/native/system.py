"""Kernels that call the operating system without the GIL: the thread pool's loops, and read-ahead.

Each thread of the pool stays in `serve`, where it waits on a pipe. `share` describes a job in an array, and
writes the array's address to the pipe once for each thread that should help. Those helpers take item numbers
from an atomic counter and call the job's kernel for each. The last helper to finish wakes `share`.
"""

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

# A job is an array of words with these fields.
_NEXT_ITEM = 0  # The first item that no helper has taken.
_ITEM_COUNT = 1
_HELPERS = 2  # How many helpers have not finished.
_LOCK = 3  # A lock that is held until they all have.
_ENTRY = 4  # The address of the kernel's machine code.
_ARGUMENTS, _ARGUMENT_COUNT = 5, 6  # The kernel's arguments after the scratch and the item's number.
_FAILED, _FAILED_COUNT = 7, 8  # The numbers of the items for which the kernel raised.
_JOB_LENGTH = 9

_MAX_ARGUMENTS = 32
_MAX_MESSAGES_PER_WRITE = 64  # A pipe never splits a write of 512 bytes.
_BYTES_PER_REQUEST = 128 << 10  # Linux may read ahead only part of a longer range.

_read, _write, _madvise = c_function("read"), c_function("write"), c_function("madvise")
_new_lock, _free_lock = c_function("PyThread_allocate_lock"), c_function("PyThread_free_lock")
_acquire, _release = c_function("PyThread_acquire_lock"), c_function("PyThread_release_lock")
# Calls the `entry` of `compiler.machine_code`, and returns nonzero if it raised. `answer` is two words long.
_call_entry = operation(
    "call_entry",
    "*entry, answer, words",
    """%error = add i64 %answer, 8
    %status = call i32 %entry(i64 %answer, i64 %error, i64 %words)
    %result = zext i32 %status to i64""",
)


@compiled
def share(pipe: int, helpers: int, entry: int, arguments: ndarray, failed: ndarray, scratch: ndarray) -> int:
    """Has the pool call a kernel for each item, and waits until it has.

    Ctrl-C takes effect only after this returns, so no memory is freed while a helper uses it.

    Args:
        pipe: The write end of the pool's pipe.
        helpers: How many threads to wake, which must be at least one.
        entry: The address of a kernel that takes a scratch, an item's number and then `arguments`.
        arguments: A word for each argument.
        failed: An array with a place for each item. It gets the numbers of those that raised, in any order.
        scratch: Memory for the job's description.

    Returns:
        How many items raised.
    """
    job, scratch = zeros(scratch, _JOB_LENGTH, np.int64)
    messages, scratch = take(scratch, _MAX_MESSAGES_PER_WRITE, np.int64)
    lock = _new_lock()
    if len(arguments) > _MAX_ARGUMENTS or not lock:
        raise MemoryError
    job[_ENTRY] = entry
    job[_HELPERS], job[_LOCK] = helpers, lock
    job[_ARGUMENTS], job[_ARGUMENT_COUNT] = address(arguments), len(arguments)
    job[_FAILED], job[_ITEM_COUNT] = address(failed), len(failed)
    messages.fill(address(job))
    _acquire(lock, 1)
    while helpers:  # A signal may interrupt a write, which then writes nothing and returns -1.
        helpers -= max(_write(pipe, messages, 8 * min(helpers, _MAX_MESSAGES_PER_WRITE)), 0) // 8
    _acquire(lock, 1)  # This blocks until the last helper releases the lock.
    _release(lock)
    _free_lock(lock)
    return job[_FAILED_COUNT]


@compiled
def serve(pipe: int, scratch: ndarray, kernel_scratch: int) -> None:
    """Helps with each job whose address arrives on the pipe, until the address 0 arrives.

    The pipe must stay open. `kernel_scratch` is the address of the array object that every kernel on this
    thread gets as its scratch.
    """
    words, scratch = take(scratch, 2 + _MAX_ARGUMENTS, np.int64)
    answer, scratch = take(scratch, 2, np.int64)
    while True:
        if _read(pipe, answer, 8) > 0:  # A signal may interrupt the read.
            if not answer[0]:
                return
            _work_on(array_at(answer[0], _JOB_LENGTH, np.int64), kernel_scratch, words, answer)


@compiled
def _work_on(job: ndarray, kernel_scratch: int, words: ndarray, answer: ndarray) -> None:
    """Runs the job's items until none is left. `words` and `answer` are buffers for the kernel's calls."""
    copy_bytes(words[2:], job[_ARGUMENTS], 8 * job[_ARGUMENT_COUNT])
    failed = array_at(job[_FAILED], job[_ITEM_COUNT], np.int64)
    lock = job[_LOCK]
    words[0] = kernel_scratch
    words[1] = add_atomically(job[_NEXT_ITEM:], 1)
    while words[1] < len(failed):
        if _call_entry(job[_ENTRY], answer, words):
            failed[add_atomically(job[_FAILED_COUNT:], 1)] = words[1]
        words[1] = add_atomically(job[_NEXT_ITEM:], 1)
    if add_atomically(job[_HELPERS:], -1) == 1:  # Once a helper has counted itself out, `job` may be freed.
        _release(lock)


@compiled
def ask_for(data: ndarray, starts: ndarray, stops: ndarray) -> int:
    """Asks the operating system to read these spans of a mapped file, and returns the bytes that it accepted.

    Each span must start at a page. Python's own `mmap.madvise` would hold the GIL.
    """
    accepted = 0
    for n in range(len(starts)):
        for at in range(max(starts[n], 0), stops[n], _BYTES_PER_REQUEST):
            length = min(stops[n] - at, _BYTES_PER_REQUEST)
            if np.int32(_madvise(address(data) + at, length, mmap.MADV_WILLNEED)) == 0:
                accepted += length
    return accepted

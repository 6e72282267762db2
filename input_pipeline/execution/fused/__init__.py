"""The usual chains as single compiled loops, for batches that stay on one CPU device.

There XLA makes a pass over the batch for each transform, into fresh memory. These loops make one,
into memory that is reused, on the prefetch threads. Tests compare the two paths.
"""

"""Runs a transform for a loader. There is one way that a batch is made:

    step -> ids and random keys -> host (read, decode, warp, edit) -> transfer -> device (the rest, under jit)

`plan` chooses where in the chain the host stops, `host` and `warping` have the host's operations, `device`
has the rest, and `prefetch` runs them ahead of the training loop. `device_data` does the same work with the
whole source on the devices, so that the host takes no part.
"""

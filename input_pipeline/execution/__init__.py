"""Runs a transform for a loader. Every batch is made in the same way:

    step -> ids and random keys -> host (read, decode, warp, edit) -> transfer -> device (the rest, under jit)

`plan` chooses where in the chain the host stops, and `checks` verifies that the chain fits its source.
`host`, `warping` and `text` hold the host's operations, and `device` runs the rest of the chain. `prefetch`
runs all of this ahead of the train loop. `device_data` does the same work with the whole source on the
devices, so that the host takes no part.
"""

"""Which example each position of a stream holds."""

import typing

from input_pipeline.orders.order import Order as Order

# Each line above makes a name public. Type checkers know that from the `as`.
if not typing.TYPE_CHECKING:
    __all__ = [name for name, value in globals().items() if callable(value)]

"""Orders, which decide the example at each position of a stream."""

import typing

from input_pipeline.orders.blocks import blocks as blocks
from input_pipeline.orders.groups import balanced as balanced
from input_pipeline.orders.groups import mixture as mixture
from input_pipeline.orders.groups import staged as staged
from input_pipeline.orders.order import Order as Order
from input_pipeline.orders.weights import repeated as repeated
from input_pipeline.orders.weights import weighted as weighted

# Each line above makes a name public. Type checkers know that from the `as`.
if not typing.TYPE_CHECKING:
    __all__ = [name for name, value in globals().items() if callable(value)]

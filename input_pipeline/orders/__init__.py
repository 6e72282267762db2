"""Which example each position of a stream holds."""

from input_pipeline.orders.order import Order

__all__ = ["Order"]

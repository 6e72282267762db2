"""Which example each position of a stream holds."""

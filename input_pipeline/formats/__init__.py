"""From a name or a path to a source, by way of a store. Start at `load.py`."""

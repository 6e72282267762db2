"""Turns a name or a path into a source, usually by preparing a store. Start reading at `load.py`."""

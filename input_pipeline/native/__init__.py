"""Loops that Numba compiles once for a machine, and that then run without it and without Python's lock.

Other folders import only `calling` and `crew`, which do not import Numba.
"""

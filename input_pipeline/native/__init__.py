"""Kernels that Numba compiles once for each machine, and that then run without Numba and without the GIL.

Other packages import only `binding`, which does not import Numba. In the kernels, an image is a 2-D array of
bytes with the shape (rows, bytes in a row), and `scratch` is the memory from which they take their buffers.
"""

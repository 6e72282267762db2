"""The C kernels that decode, warp and edit images without the GIL, and their one Python binding.

Other packages import only `binding`. `build` compiles the kernels when the package is installed.
"""

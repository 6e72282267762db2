"""Turns the bytes of image files into pixels. It does not use `Source` or `Transform`."""

"""Writes and reads stores: prepared examples in files on a disk or in a bucket. It does not use `Source`."""

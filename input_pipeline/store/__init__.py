"""Prepared examples as files, on a disk or in a bucket. It knows no Source."""

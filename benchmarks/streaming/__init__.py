"""Compares streaming a store from a bucket with a local copy, LitData and MosaicML Streaming."""

"""Reading a store in place from a bucket, against a local copy and against LitData."""

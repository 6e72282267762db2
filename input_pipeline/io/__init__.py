"""Files, buckets, optional packages and machine resources. Every other folder may use these."""

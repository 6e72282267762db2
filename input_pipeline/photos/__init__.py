"""Photos stay encoded in the store: checking them on the way in, and decoding them on the way out."""

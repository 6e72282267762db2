"""The streams of batches that users hold: loaders, their iterators, and their exports to other frameworks."""

"""Lists that name photos: reading their cells, and finding the files."""

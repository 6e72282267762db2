"""Where the images, masks, labels and splits lie in a folder: given, published, or proved by the files."""

"""TensorFlow Datasets. Only `builders` and `records` import it, and only a first load imports them."""

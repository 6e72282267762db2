"""Data sets that `load` knows by name, such as "cifar10"."""

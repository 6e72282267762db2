"""A task is its data, model, loss, metrics and pictures. `catalogue.py` finds one by its name."""

"""The built-in tasks. Each defines its data, model, loss, metrics and pictures."""

"""Using a run without training it: scoring, sampling, predicting and exporting."""

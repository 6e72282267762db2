"""Batches in the forms that other code, or a person, takes."""

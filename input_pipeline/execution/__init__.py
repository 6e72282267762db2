"""Cutting a chain into stages, and running them."""

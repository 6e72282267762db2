"""Turns Arrow tables into a store. Every format that reads a user's own files produces such tables."""

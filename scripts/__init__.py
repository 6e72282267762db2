"""Checks and chores for a checkout."""

"""Imports the user's models, tasks and transforms, keeps copies, and decides whether they may run."""

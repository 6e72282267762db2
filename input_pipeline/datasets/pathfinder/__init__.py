"""Pathfinder: are two discs joined by a dashed path? The release's reader, and our own generator."""

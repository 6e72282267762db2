"""Benchmarks of speed, memory and accuracy. Each one's docstring gives its command and method."""

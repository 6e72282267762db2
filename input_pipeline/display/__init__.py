"""Draws the summaries and labelled examples that notebooks and the commands show."""

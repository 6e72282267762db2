"""Shows data to people: the summaries and the labelled examples that notebooks and the commands share."""

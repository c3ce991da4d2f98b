"""A test across revisions: against a merge base, through a conflict, over time, and in search of one commit."""

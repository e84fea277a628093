"""Bringing in a dataset's files while the ranks run, in the order in which they ask for them."""

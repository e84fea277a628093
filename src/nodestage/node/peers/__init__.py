"""Staging together: each part is read from the source once, and passed on between the nodes."""

"""Filling a cache entry from a source."""

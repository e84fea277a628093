"""Seeded trials, each of which breaks one thing at a random moment. bin/chaos runs them."""

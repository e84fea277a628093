"""The nodes' side of `nodestage bench`."""

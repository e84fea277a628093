"""Checks that a node is fit for a job: the probe, and those of `nodestage doctor`."""

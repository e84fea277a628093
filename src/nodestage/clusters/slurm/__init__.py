"""Slurm: one allocation holds the agents, whose mailboxes are in a shared folder."""

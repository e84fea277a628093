"""Reading what the ranks log, and how busy the GPUs are, for the curves."""

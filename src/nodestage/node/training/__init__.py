"""One attempt at training: its ranks, its checkpoints and its records."""

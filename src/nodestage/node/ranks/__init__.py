"""A node's training processes: starting them, reading their output and ending them."""

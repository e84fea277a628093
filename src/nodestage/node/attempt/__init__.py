"""One attempt at training: the first node's coordinator, and each node's supervisor."""

"""The agent: all that runs on a node, with the standard library and the stores alone."""

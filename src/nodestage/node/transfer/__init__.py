"""Moving a dataset's parts onto this node's disk, from the source or from a peer."""

"""A job's `output` folder: the durable format, for the nodes and for the flow's machine."""

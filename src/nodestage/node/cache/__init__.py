"""A node's cache of datasets: entries, leases, checksums and eviction."""

"""Kubernetes and OpenShift: a pod per node, each with its own volume at the same path."""

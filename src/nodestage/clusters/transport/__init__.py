"""Reaching an agent's mailbox on another host, through ssh or a pod's exec."""

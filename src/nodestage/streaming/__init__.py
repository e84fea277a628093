"""The ranks' side of `placement: stream`. It needs only the standard library."""

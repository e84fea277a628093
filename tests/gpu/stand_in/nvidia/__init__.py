"""Puts the stand-in `nvidia.dali` ahead of any real one, and keeps torch's `nvidia` packages."""

__path__ = __import__("pkgutil").extend_path(__path__, __name__)

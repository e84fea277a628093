"""Reaching a Prefect server on this machine without the site's HTTP proxy."""

from __future__ import annotations

import os
import urllib.request

LOOPBACK = "127.0.0.1"


def exempt_loopback() -> None:
    """Add 127.0.0.1 to `no_proxy`, or Prefect's client would send even that to the proxy."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.get("no", "")
    if proxies.keys() & {"http", "all"} and not {"*", LOOPBACK} & set(exempt.split(",")):
        os.environ["no_proxy"] = f"{exempt},{LOOPBACK}".lstrip(",")

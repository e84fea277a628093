"""Keeping a site's HTTP proxy out from between Prefect and a server on this machine."""

from __future__ import annotations

import os
import urllib.request

LOOPBACK = "127.0.0.1"


def exempt_loopback() -> None:
    """For this process and its children. Prefect's client would send even 127.0.0.1 to a proxy."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.get("no", "")
    if proxies.keys() & {"http", "all"} and not {"*", LOOPBACK} & set(exempt.split(",")):
        os.environ["no_proxy"] = f"{exempt},{LOOPBACK}".lstrip(",")

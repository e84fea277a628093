"""TLS between a run's agents. Each shows the run's certificate, and accepts no other."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import ssl
from collections.abc import Generator

from nodestage.errors import NodestageError


@functools.cache
def tls_context(token: str, *, server: bool) -> ssl.SSLContext:
    """Return the settings for one end of a connection, given `Secrets.token`."""
    key, _, certificate = token.partition(".")
    if not certificate:
        raise NodestageError(
            "An earlier release of nodestage gave this node its work, and sent no certificate. "
            "Cancel the job, and run it with one release."
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # the certificate names no host: it stands for the run
    context.verify_mode = ssl.CERT_REQUIRED
    if server:
        context.num_tickets = 0
    certificate, key = _pem("CERTIFICATE", certificate), _pem("PRIVATE KEY", key)
    context.load_verify_locations(cadata=certificate)
    with _as_path(certificate) as certificate_path, _as_path(key) as key_path:
        context.load_cert_chain(certificate_path, key_path)
    return context


def _pem(label: str, text: str) -> str:
    lines = "".join(f"{text[at : at + 64]}\n" for at in range(0, len(text), 64))
    return f"-----BEGIN {label}-----\n{lines}-----END {label}-----\n"


@contextlib.contextmanager
def _as_path(text: str) -> Generator[str]:
    """Yield a pipe's path, because `ssl` loads a key only by path, and no disk should have it."""
    reading, writing = os.pipe()
    try:
        with open(writing, "w") as pipe:
            pipe.write(text)
        yield f"/proc/self/fd/{reading}"
    finally:
        os.close(reading)


def shut_down(connection: socket.socket) -> None:
    """End another thread's reads and writes.

    `SSLSocket.shutdown` would first turn TLS off, and that thread might then write in the clear.
    """
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)

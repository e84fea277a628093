"""Making the key and the certificate by which a run's agents know each other."""

from __future__ import annotations

import base64
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

# The widest span that X.509 has, so that no node's clock matters. Only the run has the key.
_VALID_FROM, _VALID_UNTIL = datetime(1950, 1, 1), datetime(9999, 12, 31, 23, 59, 59)


def new_token() -> str:
    """Return a `Secrets.token`: a new key and its self-signed certificate, as one line."""
    key = ec.generate_private_key(ec.SECP256R1())  # a FIPS build of OpenSSL may lack Ed25519
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "nodestage agent")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .sign(key, hashes.SHA256())
    )
    parts = (
        key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption()),
        certificate.public_bytes(Encoding.DER),
    )
    return ".".join(base64.b64encode(part).decode() for part in parts)

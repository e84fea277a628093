"""From gcsfs's and adlfs's option names to the object driver's settings.

Each returns None for options that only the fsspec driver understands, which then takes over.
"""

from __future__ import annotations

import json
import os

from nodestage.protocol.codec import Json

GCS_SCHEMES = ("gs", "gcs")
AZURE_SCHEMES = ("az", "abfs", "abfss")
_AZURE_SETTING_FOR = {
    **{name: name for name in ("account_name", "account_key", "tenant_id", "client_id")},
    "client_secret": "client_secret",
    "sas_token": "sas_key",
    "anon": "skip_signature",
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


def gcs_config(options: Json) -> Json | None:
    if options.keys() - {"token", "project", "endpoint_url"}:
        return None
    config: Json = {}
    if endpoint := options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST"):
        config["base_url"] = endpoint.rstrip("/") if "://" in endpoint else f"http://{endpoint}"
    token = options.get("token")
    if token == "anon":
        return config | {"skip_signature": True}
    if isinstance(token, dict):
        is_key = token.get("type") == "service_account"
        return config | {"service_account_key": json.dumps(token)} if is_key else None
    if token in (None, "google_default", "cloud"):
        return config
    return config | {"application_credentials": token} if os.path.isfile(token) else None


def azure_config(options: Json, host: str) -> Json | None:
    """Return the driver's settings.

    `host` is what follows the container in `container@account.dfs.core.windows.net`.
    """
    given = dict(options)
    text = given.pop("connection_string", None) or os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    if given.keys() - _AZURE_SETTING_FOR.keys():
        return None
    parts = dict(part.split("=", 1) for part in (text or "").split(";") if "=" in part)
    if parts.get("EndpointSuffix", "core.windows.net") != "core.windows.net":
        return None
    given = {"account_name": host.partition(".")[0], **parts, **given}
    return {_AZURE_SETTING_FOR[k]: v for k, v in given.items() if k in _AZURE_SETTING_FOR and v}

"""From gcsfs's and adlfs's option names to the object driver's settings.

Each returns None for options that only the fsspec driver understands, which then takes over.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path

from nodestage.protocol.codec import Json
from nodestage.protocol.job import Credential
from nodestage.stores import credentials
from nodestage.stores.driver_settings import DriverSettings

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
_AZURE_LOGINS = ("account_key", "sas_key", "client_secret", "skip_signature")
_GCS_FILES_OF_THE_DRIVER = ("service_account", "authorized_user")


def gcs_settings(options: Json) -> DriverSettings | None:
    if options.keys() - {"token", "project", "endpoint_url"}:
        return None
    config: Json = {}
    if endpoint := options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST"):
        config["base_url"] = endpoint.rstrip("/") if "://" in endpoint else f"http://{endpoint}"
    token, credential = options.get("token"), None
    if token == "anon":
        config["skip_signature"] = True
    elif isinstance(token, dict):
        if token.get("type") != "service_account":
            return None
        config["service_account_key"] = json.dumps(token)
    elif (name := _gcs_name(token)) in credentials.lent or gcs_credential_to_lend(options):
        credential = functools.partial(credentials.credential, name)
    elif name != _gcs_name(None):
        if not os.path.isfile(str(token)):
            return None
        config["application_credentials"] = token
    # Or GCS would send a compressed object decoded, with no length and no ranges.
    return DriverSettings("GCSStore", config, credential, headers={"Accept-Encoding": "gzip"})


def _gcs_name(token: str | None) -> str:
    return "gcs:" if token in (None, "google_default", "cloud") else f"gcs:{token}"


def gcs_credential_to_lend(options: Json) -> str | None:
    """Name the file of credentials if only Google's SDK can use it, as with federation."""
    if isinstance(token := options.get("token"), dict):
        return None
    name = _gcs_name(token)
    path = name.removeprefix("gcs:") or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", "")
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads(Path(path).read_bytes())["type"] not in _GCS_FILES_OF_THE_DRIVER:
            return name
    return None


def azure_settings(options: Json, host: str) -> DriverSettings | None:
    """`host` is what follows the container in `container@account.dfs.core.windows.net`."""
    given = dict(options)
    text = given.pop("connection_string", None)
    if given.keys() - _AZURE_SETTING_FOR.keys():
        return None
    account, _, service = host.partition(".")
    config = _azure_renamed({"account_name": account, **given})
    parts = _fields_of(text)
    if not parts and not config.keys() & set(_AZURE_LOGINS):
        parts = _fields_of(os.environ.get("AZURE_STORAGE_CONNECTION_STRING"))
        if config.get("account_name") not in (None, parts.get("AccountName")):
            parts = {}  # it is another account's
    config = _azure_renamed(parts) | config
    suffix = parts.get("EndpointSuffix") or service.partition(".")[2]
    if suffix.startswith("core.") and suffix != "core.windows.net":  # a sovereign cloud's
        config.setdefault("endpoint", f"https://{config.get('account_name')}.blob.{suffix}")
    for setting, name in (("account_key", "access_key"), ("sas_key", "sas_token")):
        if setting in config:
            found = Credential({name: config[setting].removeprefix("?")})
            return DriverSettings("AzureStore", config, lambda: found)  # noqa: B023
    return DriverSettings("AzureStore", config)


def _fields_of(connection_string: str | None) -> dict[str, str]:
    return dict(part.split("=", 1) for part in (connection_string or "").split(";") if "=" in part)


def _azure_renamed(given: Json) -> Json:
    return {_AZURE_SETTING_FOR[k]: v for k, v in given.items() if k in _AZURE_SETTING_FOR and v}

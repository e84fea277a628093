"""From s3fs's option names, AWS's variables and its profile files to the S3 driver's settings."""

from __future__ import annotations

import base64
import configparser
import functools
import os
import time

from nodestage.errors import NodestageError
from nodestage.protocol.codec import Json
from nodestage.protocol.job import Credential
from nodestage.stores import credentials
from nodestage.stores.driver_settings import DriverSettings

_SETTING_FOR = {
    "key": "access_key_id",
    "username": "access_key_id",
    "aws_access_key_id": "access_key_id",
    "secret": "secret_access_key",
    "password": "secret_access_key",
    "aws_secret_access_key": "secret_access_key",
    "token": "token",
    "aws_session_token": "token",
    "endpoint_url": "endpoint",
    "region": "region",
    "region_name": "region",
    "anon": "skip_signature",
    "requester_pays": "request_payer",
}
_VARIABLES_FOR = {
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
}
_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_KEYS = ("access_key_id", "secret_access_key", "token")
_NEEDING_THE_SDK = (
    "role_arn",
    "sso_session",
    "sso_start_url",
    "credential_process",
    "login_session",
)
_PROFILE_KEPT_S = 5  # a login tool may write new keys there at any time
ENCRYPTION_OPTIONS = {
    "ServerSideEncryption": "server_side_encryption",
    "SSEKMSKeyId": "sse_kms_key_id",
    "BucketKeyEnabled": "sse_bucket_key_enabled",
    "SSECustomerKey": "sse_customer_key_base64",
    "SSECustomerAlgorithm": None,  # there is only one
}
# These tune s3fs and botocore, and change nothing that is read or written.
_TUNING = (
    "use_ssl",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "max_concurrency",
    "use_listings_cache",
    "skip_instance_cache",
)
S3_OPTIONS = (
    *_SETTING_FOR,
    *_TUNING,
    "profile",
    "verify",
    "client_kwargs",
    "config_kwargs",
    "s3_additional_kwargs",
)


def s3_settings(options: Json) -> DriverSettings:
    """Options beat variables, which beat profiles."""
    flat = _flat(options)
    config = {k: v for k, v in _renamed(flat).items() if k not in _KEYS} | _encryption(flat)
    profile = _renamed(_profile(_profile_name(flat)))
    for name, variables in _VARIABLES_FOR.items():
        found = next(filter(None, map(os.environ.get, variables)), profile.get(name))
        if found:
            config.setdefault(name, found)
    if "endpoint" in config:
        endpoint = config["endpoint"].rstrip("/")
        scheme = "https" if flat.get("use_ssl", True) else "http"
        config["endpoint"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if flat.get("config_kwargs", {}).get("s3", {}).get("addressing_style") == "virtual":
        config["virtual_hosted_style_request"] = True
    verify = flat.get("verify", os.environ.get("AWS_CA_BUNDLE"))
    if isinstance(verify, str) and verify and not os.path.isfile(verify):
        raise NodestageError(f"The CA file {verify} is not on this node. Correct `verify`.")
    credential = None if flat.get("anon") else _credential(flat)
    return DriverSettings("S3Store", config, credential, verify is not False and (verify or True))


def _flat(options: Json) -> Json:
    return {**options.get("client_kwargs", {}), **options}


def _renamed(given: Json) -> Json:
    found = {_SETTING_FOR[k]: v for k, v in given.items() if k in _SETTING_FOR and v}
    return {name: v if isinstance(v, bool) else str(v) for name, v in found.items()}


def _encryption(flat: Json) -> Json:
    given = flat.get("s3_additional_kwargs", {})
    config = {name: v for key, v in given.items() if (name := ENCRYPTION_OPTIONS.get(key))}
    if key := config.get("sse_customer_key_base64"):
        # botocore takes the 32 bytes themselves, which a job file can hold only if they are text.
        encoded = base64.b64encode(key.encode()).decode() if len(key) == 32 else key
        config |= {"server_side_encryption": "sse-c", "sse_customer_key_base64": encoded}
    return config


def _keys_among(settings: Json) -> Credential | None:
    keys = {name: settings[name] for name in _KEYS if settings.get(name)}
    return Credential({"secret_access_key": "", **keys}) if "access_key_id" in keys else None


def given_keys(options: Json) -> Credential | None:
    """Return the keys in the options or, unless those name a profile, in the variables."""
    flat = _flat(options)
    variables = dict(zip(_KEYS, map(os.environ.get, _KEY_VARIABLES), strict=True))
    return _keys_among(_renamed(flat)) or (None if flat.get("profile") else _keys_among(variables))


def _profile_name(flat: Json) -> str:
    return str(flat.get("profile") or os.environ.get("AWS_PROFILE") or "default")


def credential_to_lend(options: Json) -> str | None:
    """Name the profile that the nodes cannot be expected to use by themselves, if there is one.

    The default profile's plain keys stay here, or they would take the place of the nodes' roles.
    """
    name = _profile_name(flat := _flat(options))
    if flat.get("anon") or given_keys(options) or not (profile := _profile(name)):
        return None
    has_keys = name != "default" and _keys_among(_renamed(profile))
    return f"aws:{name}" if has_keys or profile.keys() & _NEEDING_THE_SDK else None


def _credential(flat: Json) -> credentials.GetCredential | None:
    """Return where the keys come from, or None for the driver to use this node's own role."""
    if given := given_keys(flat):
        return lambda: given
    name = _profile_name(flat)
    needs_sdk = _profile(name).keys() & _NEEDING_THE_SDK
    if not needs_sdk and (own := _keys_among(_renamed(_profile(name)))):
        reread = functools.lru_cache(1)(lambda _: _keys_among(_renamed(_profile(name))) or own)
        return lambda: reread(time.monotonic() // _PROFILE_KEPT_S)
    has_role = any(map(os.environ.get, _ROLE_VARIABLES))
    if needs_sdk or (f"aws:{name}" in credentials.lent and not (has_role and name == "default")):
        return functools.partial(credentials.credential, f"aws:{name}")
    no_instance_role = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if flat.get("profile") or (no_instance_role and not has_role):
        where = f" for the profile {name}" * (name != "default")
        raise NodestageError(
            f"No S3 keys were found{where}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "give `key` and `secret` in `storage_options` (`anon: true` for a public bucket)."
        )
    return None


def _profile(name: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for variable, default in (
        ("AWS_CONFIG_FILE", "~/.aws/config"),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ):
        parser = configparser.RawConfigParser(strict=False)
        parser.read(os.path.expanduser(os.environ.get(variable, default)), encoding="utf-8-sig")
        for section in (f"profile {name}", name):
            if parser.has_section(section):
                found.update(parser[section])
    return found

"""From s3fs's option names, AWS's variables and its profile files to the S3 driver's settings."""

from __future__ import annotations

import configparser
import os
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.protocol.codec import Json

_SETTING_FOR = {
    "key": "access_key_id",
    "username": "access_key_id",
    "aws_access_key_id": "access_key_id",
    "secret": "secret_access_key",
    "password": "secret_access_key",
    "aws_secret_access_key": "secret_access_key",
    "token": "session_token",
    "aws_session_token": "session_token",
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
_KEYS = ("access_key_id", "secret_access_key", "session_token")
# These tune s3fs and botocore, and change nothing that is read or written.
_TUNING = (
    "use_ssl",
    "config_kwargs",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "max_concurrency",
    "use_listings_cache",
    "skip_instance_cache",
)
S3_OPTIONS = (*_SETTING_FOR, *_TUNING, "profile", "verify", "client_kwargs")


def s3_config(options: Json) -> tuple[Json, Json]:
    """Return the driver's store and client settings. Options beat variables beat profiles."""
    flat = {**options.get("client_kwargs", {}), **options}
    config = {_SETTING_FOR[k]: v for k, v in flat.items() if k in _SETTING_FOR and v}
    config = {name: v if isinstance(v, bool) else str(v) for name, v in config.items()}
    profile = _profile(flat.get("profile") or os.environ.get("AWS_PROFILE"))
    for name, variables in _VARIABLES_FOR.items():
        found = next(filter(None, map(os.environ.get, variables)), profile.get(name))
        if found:
            config.setdefault(name, found)
    if "endpoint" in config:
        endpoint = config["endpoint"].rstrip("/")
        scheme = "https" if flat.get("use_ssl", True) else "http"
        config["endpoint"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if not config.get("skip_signature") and "access_key_id" not in config:
        config.update(_credentials(profile, prefer_profile=bool(flat.get("profile"))))

    client: Json = {}
    verify = flat.get("verify", os.environ.get("AWS_CA_BUNDLE", True))
    if verify is False:
        client["allow_invalid_certificates"] = True
    elif isinstance(verify, str) and verify:
        if not os.path.isfile(verify):
            raise NodestageError(f"The CA file {verify} is not on this node. Correct `verify`.")
        client["root_certificate"] = Path(verify).read_bytes()
    return config, client


def _credentials(profile: dict[str, str], prefer_profile: bool) -> dict[str, str]:
    from_env = {k: os.environ.get(v, "") for k, v in zip(_KEYS, _KEY_VARIABLES, strict=True)}
    for source in (profile,) if prefer_profile else (from_env, profile):
        if source.get("access_key_id"):
            return {name: source[name] for name in _KEYS if source.get(name)}
    no_instance_role = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if prefer_profile or (no_instance_role and not any(map(os.environ.get, _ROLE_VARIABLES))):
        raise NodestageError(
            "No S3 keys were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give "
            "`key` and `secret` in `storage_options` (`anon: true` for a public bucket)."
        )
    return {}


def _profile(name: str | None) -> dict[str, str]:
    """Read a profile's static keys, region and endpoint."""
    found: dict[str, str] = {}
    for variable, default in (
        ("AWS_CONFIG_FILE", "~/.aws/config"),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ):
        parser = configparser.RawConfigParser(strict=False)
        parser.read(os.path.expanduser(os.environ.get(variable, default)), encoding="utf-8-sig")
        for section in (f"profile {name or 'default'}", name or "default"):
            if parser.has_section(section):
                found.update(parser[section])
    return {_SETTING_FOR[key]: value for key, value in found.items() if key in _SETTING_FOR}

"""Credentials that nothing can renew, and when they expire. It does no IO."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from urllib.parse import parse_qsl, urlsplit

from nodestage.protocol.job import Location, Secrets
from nodestage.stores import S3_SCHEMES, cloud_options, s3_options, scheme_of
from nodestage.stores.credentials import clock_time
from nodestage.system.units import format_duration

_DAY_S = 24 * 3600.0
# How long a job may need each, with its time in a queue, unless its own time limit is longer.
_OUTPUT_NEEDED_S, _SOURCE_NEEDED_S = 7 * _DAY_S, _DAY_S
_SAS_VARIABLES = ("AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN")
_USE_A_PROFILE = "Name an AWS profile instead, which is renewed."


def expiry_warnings(secrets: Secrets, time_limit_s: float | None, now: float) -> Iterator[str]:
    """Say which credentials may expire while the job needs them."""
    uses = [
        (f"the dataset {name}", at, _SOURCE_NEEDED_S, "no node can stage it")
        for name, at in secrets.sources.items()
    ]
    if secrets.output:
        uses.insert(
            0, ("`output`", secrets.output, _OUTPUT_NEEDED_S, "checkpoints stay on the nodes")
        )
    for what, location, needed_s, effect in uses:
        is_s3 = scheme_of(location.url) in S3_SCHEMES
        if (at := expires_at(location, secrets.store_env)) is None:
            if is_s3 and location is secrets.output and _session_token(location):
                yield (
                    f"the keys for {what} are temporary, and cannot be renewed. Once they expire, "
                    f"{effect}. {_USE_A_PROFILE}"
                )
        elif at < now + max(needed_s, time_limit_s or 0):
            when = f"expire in {format_duration(at - now)}," if at > now else "expired"
            remedy = _USE_A_PROFILE if is_s3 else "Get a signature that lasts longer."
            yield (
                f"the credentials for {what} {when} at {clock_time(at)}, and cannot be renewed. "
                f"From then on, {effect}. {remedy}"
            )


def expires_at(location: Location, variables: Mapping[str, str]) -> float | None:
    """Return the earliest end that a location's keys or signatures state, if they state one."""
    scheme, ends = scheme_of(location.url), list[float | None]()
    if scheme in S3_SCHEMES:
        token = _session_token(location)
        if token and token == variables.get("AWS_SESSION_TOKEN"):
            # As `aws configure export-credentials` and aws-vault set it.
            ends.append(_timestamp(variables.get("AWS_CREDENTIAL_EXPIRATION", "")))
    elif scheme in cloud_options.AZURE_SCHEMES:
        host = urlsplit(location.url).netloc.partition("@")[2]
        if settings := cloud_options.azure_settings(location.options, host):
            config, signature = settings.config, ""
            if not config.keys() & {"account_key", "client_secret", "skip_signature"}:
                given = [config.get("sas_key"), *map(variables.get, _SAS_VARIABLES)]
                signature = next(filter(None, given), "")
            ends.append(_signed_until(signature.removeprefix("?")))
    elif scheme in ("http", "https"):
        ends += [_signed_until(url.partition("?")[2]) for url in location.urls]
    return min((end for end in ends if end and 0 < end < 1e11), default=None)  # not just any number


def _session_token(location: Location) -> str | None:
    keys = s3_options.given_keys(location.options)
    return keys.values.get("token") if keys else None


def _signed_until(query: str) -> float | None:
    """Read the end of a presigned URL of S3, GCS or CloudFront, or of Azure's SAS."""
    fields = {name.lower(): value for name, value in parse_qsl(query)}
    with contextlib.suppress(ValueError):
        for prefix in ("x-amz-", "x-goog-"):
            if began := fields.get(f"{prefix}date"):
                at = datetime.strptime(began, "%Y%m%dT%H%M%S%z").timestamp()
                return at + float(fields.get(f"{prefix}expires", ""))
        if "signature" in fields:
            return float(fields.get("expires", ""))
    return _timestamp(fields.get("se", "")) if "sig" in fields else None


def _timestamp(text: str) -> float | None:
    try:
        at = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        return None
    return (at if at.tzinfo else at.replace(tzinfo=timezone.utc)).timestamp()

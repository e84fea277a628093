"""Warnings of credentials that nothing renews."""

import time

import pytest

from nodestage.control.expiry import expires_at, expiry_warnings
from nodestage.protocol.job import Location, Secrets

NOON = 1798632000  # 2026-12-30 12:00 UTC
SAS = "sv=2024-11-04&se=2026-12-30T12%3A00%3A00Z&sp=rw&sig=sesame"


@pytest.mark.parametrize("version", ["s3v4", "s3"])
def test_a_url_that_botocore_signs_is_read(version):
    import botocore.auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    keys, request = Credentials("id", "secret"), AWSRequest("GET", "http://127.0.0.1/bucket/key")
    if version == "s3v4":
        botocore.auth.S3SigV4QueryAuth(keys, "s3", "region", expires=900).add_auth(request)
    else:
        botocore.auth.HmacV1QueryAuth(keys, expires=900).add_auth(request)
    assert expires_at(Location(request.url), {}) == pytest.approx(time.time() + 900, abs=60)


@pytest.mark.parametrize(
    ("location", "variables", "expected"),
    [
        (Location(f"https://host/f?{SAS}"), {}, NOON),
        (Location("https://host/f?X-Goog-Date=20261230T110000Z&X-Goog-Expires=3600"), {}, NOON),
        (Location("az://c/p", {"sas_token": f"?{SAS}"}), {}, NOON),
        (Location("az://c", {"connection_string": f"SharedAccessSignature={SAS}"}), {}, NOON),
        (Location("az://c/p"), {"AZURE_STORAGE_SAS_TOKEN": SAS}, NOON),
        (Location("az://c/p", {"account_key": "k"}), {"AZURE_STORAGE_SAS_TOKEN": SAS}, None),
        (Location("https://host/f?se=2026-12-30&expires=5"), {}, None),
        (Location("https://host/f?X-Amz-Date=soon&sig=x&se=never"), {}, None),
        (Location("https://host/f?Signature=x&Expires=-" + "9" * 400), {}, None),
    ],
)
def test_a_signature_s_end_is_read(location, variables, expected):
    assert expires_at(location, variables) == expected


def test_keys_are_warned_of_if_the_job_may_outlast_them(monkeypatch):
    variables = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "x")
    variables |= {
        "AWS_SESSION_TOKEN": "t",
        "AWS_CREDENTIAL_EXPIRATION": "2026-12-30T13:00:00+01:00",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    own_keys = Location("s3://b/other", {"key": "id", "secret": "s"})
    sources = {"images": Location("s3://b/images"), "other": own_keys}
    secrets = Secrets("", sources, Location("s3://b/out"), variables, {})

    def said(days_before, limit_s=None):
        return list(expiry_warnings(secrets, limit_s, NOON - days_before * 86400))

    output, images = said(1 / 24)
    assert "`output` expire in 1 h 0 min, at 2026-12-30 12:00:00 UTC" in output
    assert "the dataset images" in images and "expired at" in said(-1)[0]
    assert [len(said(2)), len(said(8)), len(said(8, 10 * 86400))] == [1, 0, 2]

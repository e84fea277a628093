"""Credentials that a store's own SDK has to get, such as by SSO or by assuming a role.

Nodes have no SDK. So the flow gets them on its own machine, and lends them to the nodes.
"""

from __future__ import annotations

import contextlib
import datetime
import math
import os
import threading
import time
from collections.abc import Callable

from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.job import Credential
from nodestage.system.deadline import Deadline

GetCredential = Callable[[], Credential]

# By name, such as `aws:PROFILE` or `gcs:FILE`. Only an agent has any.
lent: dict[str, Credential] = {}

_LONGEST_KEPT_S = 300.0  # an SDK renews a credential in its last quarter of an hour
_GCS_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_kept: dict[str, tuple[Credential, Deadline]] = {}
_asking = threading.Lock()


def credential(name: str) -> Credential:
    """Return what the flow has lent under this name, or else what the SDK here gives."""
    found = lent.get(name) or from_sdk(name)
    if found.expires_at is not None and found.expires_at < time.time():
        with contextlib.suppress(NodestageError):  # this node may have the SDK and the login too
            if ((own := from_sdk(name)).expires_at or math.inf) > time.time():
                return own
        raise TransientError(
            f"The credentials of {describe(name)} expired at {clock_time(found.expires_at)}. Only "
            "a flow that follows the job renews them. Log in again if need be, and run the job."
        )
    return found


def describe(name: str) -> str:
    kind, _, which = name.partition(":")
    return (
        f"the AWS profile {which}" if kind == "aws" else which or "GOOGLE_APPLICATION_CREDENTIALS"
    )


def clock_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))


def from_sdk(name: str) -> Credential:
    """Ask the SDK, unless less than a third of the last answer's life has passed."""
    kind, _, which = name.partition(":")
    with _asking:
        if name not in _kept or _kept[name][1].expired:
            try:
                found = _from_botocore(which) if kind == "aws" else _from_google_auth(which)
            except ImportError as error:
                raise NodestageError(
                    f"The credentials of {describe(name)} need {error.name}, which is not "
                    f"installed here. Install {'botocore' if kind == 'aws' else 'google-auth'} "
                    "where the flow runs, and leave `cluster.forward_credentials` on."
                ) from None
            except Exception as error:  # each way of logging in has errors of its own
                raise NodestageError(
                    f"There are no credentials for {describe(name)}: {str(error).strip()} "
                    "Log in again, or correct it."
                ) from None
            life_s = (found.expires_at or math.inf) - time.time()
            _kept[name] = found, Deadline(min(life_s / 3, _LONGEST_KEPT_S))
        return _kept[name][0]


def _from_botocore(profile: str) -> Credential:
    import botocore.session

    session = botocore.session.Session(profile=profile)
    chain = session.get_component("credential_provider")
    for own_role in ("iam-role", "container-role"):  # this machine's, which is not the nodes'
        chain.remove(own_role)
    if not (found := session.get_credentials()):
        raise LookupError("it holds no keys.")
    keys, expiry = found.get_frozen_credentials(), getattr(found, "_expiry_time", None)
    values = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
    return Credential(
        values | ({"token": keys.token} if keys.token else {}), expiry and expiry.timestamp()
    )


def _from_google_auth(file: str) -> Credential:
    import google.auth
    import google.auth.transport.requests

    request = google.auth.transport.requests.Request()
    path = file or os.environ["GOOGLE_APPLICATION_CREDENTIALS"]
    found, _ = google.auth.load_credentials_from_file(path, _GCS_SCOPES, request=request)
    found.refresh(request)
    expiry = found.expiry and found.expiry.replace(tzinfo=datetime.timezone.utc).timestamp()
    return Credential({"token": found.token}, expiry)

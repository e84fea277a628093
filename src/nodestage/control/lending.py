"""Getting the credentials that nodes cannot get, and renewing them while the flow lives."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator

from nodestage.control.expiry import expiry_warnings
from nodestage.control.plan import Plan
from nodestage.errors import NodestageError
from nodestage.protocol.job import Location
from nodestage.protocol.steps import Renew
from nodestage.stores import S3_SCHEMES, cloud_options, credentials, s3_options, scheme_of


def _name_to_lend(location: Location) -> str | None:
    if (scheme := scheme_of(location.url)) in S3_SCHEMES:
        return s3_options.credential_to_lend(location.options)
    if scheme in cloud_options.GCS_SCHEMES:
        return cloud_options.gcs_credential_to_lend(location.options)
    return None


class Lender:
    def __init__(self, plan: Plan) -> None:
        self.latest: Renew | None = None
        self._plan = plan
        locations = plan.request.secrets.locations if plan.job.cluster.forward_credentials else []
        self._names = sorted(set(filter(None, map(_name_to_lend, locations))))

    def start(self, stop: threading.Event) -> None:
        """Get the credentials now, and again from time to time until `stop` is set."""

        def keep_renewing() -> None:
            while not stop.wait(self._plan.request.job.timing.heartbeat_s):
                self._renew()
                if self.latest and self.latest.problems:  # an SDK may take long over each try
                    stop.wait(self._plan.request.job.timing.quick_call_s)

        if self._names:
            self._renew()
            threading.Thread(target=keep_renewing, daemon=True, name="lender").start()

    def _renew(self) -> None:
        found, problems = dict(self.latest.credentials) if self.latest else {}, []
        for name in self._names:
            try:
                found[name] = credentials.from_sdk(name)
            except NodestageError as error:
                problems.append(str(error))
        self.latest = Renew(found, problems)

    def warnings(self) -> Iterator[str]:
        """Say, before the start, which credentials may fail the job later on."""
        if not (output := self._plan.request.secrets.output) or not self._plan.request.runs_ranks:
            return
        secrets, limit_s = self._plan.request.secrets, self._plan.job.cluster.time
        yield from expiry_warnings(secrets, limit_s, time.time())
        if (name := _name_to_lend(output)) and name in self._names:
            try:
                expires_at = credentials.from_sdk(name).expires_at
            except NodestageError as error:
                yield str(error)
                return
            if expires_at:
                yield (
                    f"the credentials of {credentials.describe(name)} last until "
                    f"{credentials.clock_time(expires_at)}, and are renewed only while a flow "
                    "follows the job"
                )

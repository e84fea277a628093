"""One bucket's connections, through obstore. It learns what the server wants from its refusals."""

from __future__ import annotations

import contextlib
import datetime
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import certifi
import obstore.exceptions
import obstore.store

from nodestage.errors import NodestageError
from nodestage.protocol.codec import Json
from nodestage.stores.concurrency import concurrency_of
from nodestage.stores.driver_errors import DriverError, DriverFault
from nodestage.stores.driver_settings import DriverSettings
from nodestage.stores.retries import retrying
from nodestage.system.redaction import public_url

if TYPE_CHECKING:
    from nodestage.stores.s3_requests import S3Requests

T = TypeVar("T")

_MOST_REQUESTS = 256
_ONCE: Json = {"max_retries": 0}  # the caller tries again, and can stop on request
_AGAIN: Json = {
    "max_retries": 10,
    "retry_timeout": datetime.timedelta(days=1),
    "backoff": {
        "init_backoff": datetime.timedelta(milliseconds=25),
        "max_backoff": datetime.timedelta(seconds=2),
        "base": 2,
    },
}


class Bucket:
    def __init__(self, name: str, settings: DriverSettings, silence_s: float) -> None:
        self.settings = settings
        self.silence_s = silence_s
        config = settings.config
        names = ("endpoint", "base_url", "account_name")
        self.endpoint = public_url(next((config[name] for name in names if name in config), ""))
        self.concurrency = concurrency_of(f"{settings.driver} {self.endpoint}", _MOST_REQUESTS)
        self._name = name
        self._learnt: Json = {}
        self._has_asked_region = False
        self._drivers: dict[float | None, Any] = {}
        self._lock = threading.RLock()

    def call(self, action: Callable[[Any], T], limit_s: float | None = None) -> T:
        """Do something with the driver, which makes each request once and bounds its silence.

        With `limit_s`, it tries each request again itself, and gives each that long in all. That
        is for calls of many requests, and for uploads, in which the server is silent throughout.
        """
        learnt = self._learnt
        try:
            return action(self._drivers.get(limit_s) or self._make(limit_s))
        except obstore.exceptions.GenericError as error:
            if self.settings.is_s3 and DriverError.of(error).may_be_the_region:
                self._find_region()
            if self._learnt is learnt:
                raise
        return action(self._make(limit_s))

    def delete(self, keys: list[str]) -> None:
        """Delete objects; one by one where the server has no call for many."""
        try:
            self.call(lambda driver: driver.delete(keys), self.silence_s)
        except obstore.exceptions.BaseError as error:
            if not self.settings.is_s3 or DriverError.of(error).status not in (400, 403, 405, 501):
                raise
            self._learn(disable_bulk_delete=True)
            self.call(lambda driver: driver.delete(keys), self.silence_s)

    def requests(self) -> S3Requests:
        from nodestage.stores.s3_requests import S3Requests

        config = self._config()
        region = config.get("region", "us-east-1")
        url = config.get("endpoint", f"https://s3.{region}.amazonaws.com")
        if "endpoint" not in config or not config.get("virtual_hosted_style_request"):
            url = f"{url}/{self._name}"
        return S3Requests(url, region, self.settings, self.silence_s)

    def _find_region(self) -> None:
        with self._lock:
            if not self._has_asked_region:
                with contextlib.suppress(Exception):  # the first error says more
                    region, self._has_asked_region = retrying(self.requests().region), True
                    if region and region != self._config().get("region"):
                        self._learn(region=region)

    def _learn(self, **settings: object) -> None:
        with self._lock:
            self._learnt, self._drivers = self._learnt | settings, {}

    def _config(self) -> Json:
        config = self.settings.config | self._learnt
        if self.settings.is_s3 and "endpoint" in config:
            if config.get("virtual_hosted_style_request"):
                config["endpoint"] = config["endpoint"].replace("://", f"://{self._name}.", 1)
            config["aws_endpoint_url_s3"] = config["endpoint"]  # or that variable would win
        return config

    def _make(self, limit_s: float | None) -> Any:
        with self._lock:
            if limit_s not in self._drivers:
                try:
                    self._drivers[limit_s] = self._new_driver(limit_s, self.settings.verify)
                except obstore.exceptions.GenericError as error:
                    if DriverError.of(error).fault is not DriverFault.NO_CERTIFICATES:
                        raise NodestageError(DriverError.of(error).message) from error
                    self._drivers[limit_s] = self._new_driver(limit_s, certifi.where())
            return self._drivers[limit_s]

    def _new_driver(self, limit_s: float | None, verify: bool | str) -> Any:
        settings = self.settings
        client: Json = {"allow_http": True, "default_headers": settings.headers}
        if limit_s is None:  # a large object may take hours
            client |= {"timeout": "7d", "read_timeout": datetime.timedelta(seconds=self.silence_s)}
        else:
            client["timeout"] = datetime.timedelta(seconds=limit_s)
        if isinstance(verify, str):
            client["root_certificate"] = Path(verify).read_bytes()
        elif not verify:
            client["allow_invalid_certificates"] = True
        return getattr(obstore.store, settings.driver)(
            self._name,
            config=self._config(),
            client_options=client,
            retry_config=_ONCE if limit_s is None else _AGAIN,
            credential_provider=self._provide if settings.credential else None,
        )

    def _provide(self) -> Json:
        """Give the driver its keys. It asks again, up to ten times a second, if they may change."""
        assert self.settings.credential
        found = self.settings.credential()
        lasts = found.expires_at is None and not (self.settings.is_s3 and "token" in found.values)
        soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=1)
        return {"token": None, **found.values, "expires_at": None if lasts else soon}

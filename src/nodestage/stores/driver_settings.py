"""What the object driver is told, whichever cloud it is for."""

from __future__ import annotations

from dataclasses import dataclass, field

from nodestage.protocol.codec import Json
from nodestage.stores.credentials import GetCredential


@dataclass(frozen=True)
class DriverSettings:
    driver: str  # obstore's class
    config: Json = field(repr=False)
    # The driver also reads variables, and mixes them with `config`. This beats them all.
    credential: GetCredential | None = None
    verify: bool | str = True  # or a file of CA certificates
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def is_s3(self) -> bool:
        return self.driver == "S3Store"

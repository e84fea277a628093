"""Reading Prefect's blocks for job files. A block's class need not be installed."""

from __future__ import annotations

from typing import Any

import httpx
from prefect import get_client
from prefect.exceptions import ObjectNotFound


def read_block(kind: str, name: str) -> dict[str, Any]:
    with get_client(sync_client=True) as client:
        try:
            return dict(client.read_block_document_by_name(name, kind).data)
        except ObjectNotFound:
            raise ValueError(
                f"the Prefect server has no block {kind}/{name}; create it in the UI, under Blocks"
            ) from None
        except httpx.HTTPError as error:
            said = str(error).partition("\n")[0] or type(error).__name__
            raise ValueError(
                f"the Prefect server did not give the block {kind}/{name} ({said}); "
                "check that it is up, and that this account may read blocks' secrets"
            ) from None

"""The driver's real errors, so that a change in their wording is noticed."""

import pytest
from obstore.store import S3Store

from nodestage.stores.driver_errors import DriverError, DriverFault


def error_from(web):
    store = S3Store(
        "bucket",
        endpoint=web.url,
        skip_signature=True,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )
    with pytest.raises(Exception, match="bucket") as caught:
        store.get("key")
    return DriverError.of(caught.value)


@pytest.mark.parametrize("status", [400, 403, 404, 501, 503])
def test_the_server_s_status_is_found(web, status):
    web.status = status
    found = error_from(web)
    assert found.status == status and "Debug source" not in found.message


def test_a_redirect_that_names_no_place_is_told_from_a_status(web):
    web.status = 301
    found = error_from(web)
    assert (found.status, found.fault) == (None, DriverFault.REDIRECT)

"""Schemathesis, against the schema that the server publishes."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.server.scripts import BODIES, TWO_CALLS

ROUTES = [*BODIES, "/v1/messages/count_tokens", "/tokenize", "/detokenize"]


@pytest.fixture(scope="module")
def server(serve):
    return serve(TWO_CALLS, context=512)


@pytest.mark.parametrize("path", ROUTES)
def test_no_generated_request_gets_a_5xx_or_is_left_running(server, caplog, path):
    operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[path]["POST"]
    modes = st.one_of(operation.as_strategy(mode) for mode in schemathesis.GenerationMode)

    @settings(
        derandomize=True,
        deadline=None,
        max_examples=30,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(modes)
    def send(case):
        assert case.call().status_code < 500

    send()
    server.wait_until_idle()
    # A failure inside a stream comes after its 200.
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []

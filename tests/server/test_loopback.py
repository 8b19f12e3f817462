import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.loopback import UNSHARE, needs_own_process


def test_clients_under_test_have_no_network_but_loopback(request):
    if needs_own_process():
        # There the tests are privileged, and confine themselves.
        again = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent)]
        result = subprocess.run([*UNSHARE, *again], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
    elif request.getfixturevalue("network"):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
    else:
        pytest.skip("this system lets us make no network namespace")

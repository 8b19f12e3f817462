"""A network with nothing but loopback, so that no third-party client can call home from a test."""

import ctypes
import fcntl
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net"]

_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


@contextmanager
def only_loopback():
    """Confines this thread, and the threads and processes it starts. Yields whether it can."""
    if sys.platform != "linux":
        yield False
        return
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as home:
        # Entering the namespace that we are in shows whether we would be let back into it.
        if libc.setns(home.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWNET):
            yield False
            return
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
            yield True
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


@cache
def needs_own_process():
    """Without privileges, only a new process can be given a namespace."""
    with only_loopback() as confined:
        if confined or [name for _, name in socket.if_nameindex()] == ["lo"]:
            return False
    with suppress(OSError):
        return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    return False

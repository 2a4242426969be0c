import subprocess
import sys

import pytest

# The events are raised by hand, so that a broken guard would still send nothing.
CONNECT = "import sys; sys.audit('socket.connect', None, ('192.0.2.1', 80))"


def test_only_loopback_is_allowed():
    sys.audit("socket.connect", None, ("127.0.0.2", 80))
    with pytest.raises(PermissionError):
        sys.audit("socket.connect", None, ("192.0.2.1", 80))
    with pytest.raises(PermissionError):
        sys.audit("socket.getaddrinfo", "example.invalid", 443, 0, 0, 0)


def test_child_processes_are_guarded_too():
    child = subprocess.run([sys.executable, "-c", CONNECT], capture_output=True, text=True)
    assert "tests may reach loopback only" in child.stderr

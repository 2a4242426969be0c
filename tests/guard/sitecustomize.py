"""Refuses every connection and name look-up that would leave this machine.

`conftest.py` imports it, and puts this folder on the path of every Python child.
"""

import ipaddress
import sys


def is_loopback(host):
    if host in (None, "", "localhost"):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refuse_outside(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not is_loopback(host.decode() if isinstance(host, bytes) else host):
        raise PermissionError(f"tests may reach loopback only, not {host}")


sys.addaudithook(refuse_outside)

"""Loopback stand-ins for the clouds: fake on the wire, with real scripts and a real sshd."""

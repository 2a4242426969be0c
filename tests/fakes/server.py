"""What the fake clouds' servers share: a loopback port, a request log and injected faults."""

import json
import re
import socket
import threading
import time
import traceback
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

FOR_EVER = float("inf")


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes
    time: float
    status: int | None = None

    def json(self):
        return json.loads(self.body) if self.body else None

    def matches(self, pattern):
        """`pattern` is a regular expression for the whole of `METHOD /path`."""
        return re.fullmatch(pattern, f"{self.method} {self.path}")


@dataclass
class Response:
    status: int
    body: object = None  # text is sent as it is, and anything else as JSON
    headers: dict = field(default_factory=dict)
    linger: float = 0  # keeps a stream open, and quiet, for this long


@dataclass
class Fault:
    pattern: str
    response: Response | None
    times: float
    acted_on: bool
    delay: float


class FakeServer:
    """Subclasses give `answer`. Leaving the `with` block fails if they noted `violations`."""

    def __init__(self):
        self.requests = []
        self.faults = []
        self.violations = []
        self.lock = threading.RLock()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.fake = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._http.shutdown()
        self._http.server_close()
        assert not self.violations

    def answer(self, request):
        raise NotImplementedError

    def fail(self, pattern, response=None, *, times=1, acted_on=False, delay=0):
        """Give `response` to the next matching requests; None drops the connection instead.

        With `acted_on`, the request takes effect first, so that only its reply is lost.
        """
        self.faults.append(Fault(pattern, response, times, acted_on, delay))

    def calls(self, pattern):
        return [request for request in self.requests if request.matches(pattern)]

    def dispatch(self, request):
        with self.lock:
            self.requests.append(request)
            fault = next((f for f in self.faults if f.times and request.matches(f.pattern)), None)
            if not fault:
                return self.answer(request)
            fault.times -= 1
            if fault.acted_on:
                self.answer(request)
        time.sleep(fault.delay)
        return fault.response


class _Http(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        report = traceback.format_exc()
        if not re.search("BrokenPipeError|ConnectionResetError", report):
            self.fake.violations.append(report)


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(url.query))
        request = Request(self.command, url.path, query, self.headers, body, time.time())
        if not (response := self.server.fake.dispatch(request)):
            return
        request.status = response.status
        text = response.body if isinstance(response.body, str | None) else json.dumps(response.body)
        self.send_response(response.status)
        for name, value in ({"Content-Type": "application/json"} | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((text or "").encode())
        time.sleep(response.linger)

    do_HEAD = do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def log_message(self, *arguments):
        pass

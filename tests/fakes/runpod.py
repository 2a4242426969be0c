"""A loopback Runpod whose pods run the real start command in a sandbox.

The fixtures `runpod` and `runpod_api` set the environment, for child processes too.

    runpod.fail("POST /v2/pods", acted_on=True)                     # a lost reply
    runpod.fail("DELETE .*", problem(500), times=FOR_EVER)          # refused deletes
    runpod.fail("GET /v2/pods", throttled())                        # one 429
    runpod.live[0].restart(wipe=True); runpod.live[0].delete()      # a restart; a pre-emption

The other faults are attributes, which apply to pods made after they are set.
"""

import json
import math
import re
import time
from http import HTTPStatus
from urllib.parse import unquote

import pytest

from tests.fakes import runpod_spec, sandbox
from tests.fakes.runpod_pod import Pod, timestamp
from tests.fakes.server import FakeServer, Response

API_KEY = "rpa_ACCOUNTKEY0123456789abcdefghij"
GPUS = {  # USD an hour, and GB
    "NVIDIA H100 80GB HBM3": (3.99, 80),
    "NVIDIA L40S": (1.09, 48),
    "NVIDIA L4": (0.59, 24),
}
DATA_CENTRES = ("EU-NL-1", "EU-RO-1", "EU-SE-1", "EU-FR-1", "EUR-IS-1", "US-TX-3", "US-KS-2")
LONGEST_START_COMMAND = 4000  # as users report it; the spec names no limit
NO_CAPACITY = (
    "There are no longer any instances available with the requested specifications."
    " Please refresh and try again."
)


def problem(status, detail="upstream error", errors=(), headers=None):
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    body |= {"errors": list(errors)} if errors else {}
    return Response(status, body, {"Content-Type": "application/problem+json"} | (headers or {}))


def throttled(seconds=0):
    return problem(429, "rate limit exceeded", headers={"Retry-After": str(seconds)})


class FakeRunpod(FakeServer):
    def __init__(self):
        super().__init__()
        self.pods = []  # all that were ever made
        self.page_size = 2
        self.rate_limit = None  # (requests, seconds); the real one is (60, 60)
        self.sold_out = set()  # data centres
        self.misplace_in = None  # a data centre to use, whatever was ordered
        self.wrong_gpus = None  # what `nvidia-smi` reports, whatever was ordered
        self.appear_after = 0  # seconds for which a new pod is in no list and answers 404
        self.starts = True  # False leaves pods pulling their image for ever
        self.stock_image = True  # False gives an image that has sshd and gcc
        self.prepare = None  # called with each new sandbox before it boots
        self.pod_key_may = {"GET", "DELETE", "GraphQL"}
        self.ignores_deletes = False  # answers 204 and keeps the pod
        self.skipped_in_next_list = set()  # ids, as when a pod moves between pages
        self.has_billed = True
        self._window = (0, 0)  # when it ends, and the requests in it

    def __exit__(self, *error):
        for pod in self.pods:
            if pod.sandbox:
                pod.delete()
                pod.sandbox.destroy()
        super().__exit__(*error)

    @property
    def environment(self):
        return {"RUNPOD_API_BASE_URL": self.url, "RUNPOD_API_KEY": API_KEY}

    @property
    def live(self):
        return [pod for pod in self.pods if not pod.deleted]

    def add_pod(self, name, env=None):
        """A pod that something else made. It runs nothing."""
        order = {"name": name, "image": "ubuntu", "gpu": {"id": "NVIDIA L4"}, "ports": []}
        self.pods.append(Pod(order | {"env": env or {}}, DATA_CENTRES[0], 0.59))
        return self.pods[-1]

    def answer(self, request):
        if request.headers.get("User-Agent", "Python-urllib").startswith("Python-urllib"):
            return Response(403, "error code: 1010", {"Content-Type": "text/plain"})
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if caller := next((pod for pod in self.pods if pod.key == key), None):
            return self._answer_pod(request, caller)
        if key != API_KEY:
            return problem(401, "invalid bearer token")
        headers, wait = self._count_request()
        if wait:
            return throttled(wait)
        faults = runpod_spec.request_faults(
            request.method, request.path, request.query, request.json()
        )
        response = problem(422, "validation failed", faults) if faults else self._route(request)
        faults += runpod_spec.reply_faults(
            request.method, request.path, response.status, response.body
        )
        self.violations += faults
        response.headers |= headers
        return response

    def _route(self, request):
        if request.matches("POST /v2/pods"):
            return self._create(request.json())
        if request.matches("GET /v2/pods"):
            return self._list(int(request.query.get("cursor", 0)))
        if request.matches("GET /v2/billing/pods"):
            return self._bill(request.query)
        if found := request.matches("GET /v2/catalog/gpus/(.+)"):
            return self._gpu(unquote(found[1]), request.query)
        found = request.matches(r"\w+ /v2/pods/(\w+)(/logs)?")
        if not (pod := next((p for p in self._visible() if found and p.id == found[1]), None)):
            return problem(404, "pod not found")
        if request.method == "DELETE":
            if not self.ignores_deletes:
                pod.delete("account")
            return Response(204)
        return self._logs(pod, request.query["source"]) if found[2] else Response(200, pod.shown())

    def _answer_pod(self, request, pod):
        if request.matches("POST /graphql"):
            target = re.search(r'podTerminate\(input: \{podId: "(\w+)"', request.json()["query"])
            if "GraphQL" not in self.pod_key_may or not target or target[1] != pod.id:
                return Response(200, {"errors": [{"message": "Unauthorized"}]})
            pod.delete("pod, through GraphQL")
            return Response(200, {"data": {"podTerminate": None}})
        if request.path != f"/v2/pods/{pod.id}" or request.method not in self.pod_key_may:
            return problem(403, "access denied")
        if request.method == "GET":
            return Response(200, pod.shown())
        pod.delete("pod")
        return Response(204)

    def _count_request(self):
        if not self.rate_limit:
            return {}, 0
        limit, seconds = self.rate_limit
        ends, used = self._window if time.time() < self._window[0] else (time.time() + seconds, 0)
        self._window, left = (ends, used + 1), math.ceil(ends - time.time())
        headers = {
            "RateLimit": f'"minute";r={max(0, limit - used - 1)};t={left}',
            "RateLimit-Policy": f'"minute";q={limit};w={seconds}',
        }
        return headers, (max(left, 1) if used >= limit else 0)

    def _visible(self):
        return [pod for pod in self.live if time.time() >= pod.visible_from]

    def _create(self, order):
        gpu, count = order["gpu"]["id"], order["gpu"].get("count", 1)
        start = {key: order.get(key) for key in ("entrypoint", "cmd")}
        if len(json.dumps(start)) > LONGEST_START_COMMAND:
            return problem(400, "the start command is too long")
        open_centres = [c for c in order.get("dataCenterIds", ["IN-1"]) if c not in self.sold_out]
        if gpu not in GPUS or not open_centres:
            return problem(400, NO_CAPACITY)
        pod = Pod(order, self.misplace_in or open_centres[0], GPUS[gpu][0] * count)
        pod.visible_from = time.time() + self.appear_after
        self.pods.append(pod)
        response = Response(201, pod.shown())
        if self.starts:
            pod.boot(self.wrong_gpus or [gpu] * count, self.stock_image, self.prepare)
        else:
            pod.system_log.append("error creating container: layer does not exist")
        return response

    def _list(self, start):
        pods, end = self._visible(), start + self.page_size
        page = [pod.shown() for pod in pods[start:end] if pod.id not in self.skipped_in_next_list]
        if not (more := end < len(pods)):
            self.skipped_in_next_list = set()
        pagination = {"nextCursor": str(end) if more else None, "hasNextPage": more}
        return Response(200, {"pods": page, "pagination": pagination})

    def _logs(self, pod, source):
        console = pod.sandbox.console.splitlines() if pod.sandbox else []
        events = [
            {"ts": timestamp(pod.created), "source": source, "line": line}
            for line in (pod.system_log if source == "system" else console)
        ]
        stream = "".join(f"id: {each['ts']}\ndata: {json.dumps(each)}\n\n" for each in events)
        return Response(200, stream, {"Content-Type": "text/event-stream"}, linger=10)

    def _gpu(self, name, query):
        if name not in GPUS:
            return problem(404, "resource not found")
        price, memory = GPUS[name]
        gpu = {"id": name, "name": name, "pool": None, "manufacturer": "NVIDIA", "memory": memory}
        gpu |= {"secure": True, "community": True, "maxCount": {"secure": 8, "community": 8}}
        gpu["price"] = {"secure": price, "community": price / 2}
        if "include" in query:
            if "product" not in query:
                return problem(400, "product is required with include")
            gpu["dataCenters"] = [
                {"id": c, "name": c, "availability": "NONE" if c in self.sold_out else "LOW"}
                for c in DATA_CENTRES
            ]
        return Response(200, gpu)

    def _bill(self, query):
        span = {"startTime": query["startTime"], "endTime": query["endTime"]}
        pods = [pod for pod in self.pods if pod.id == query["podId"] and self.has_billed]
        usd = sum(p.usd_per_hour * ((p.deleted or time.time()) - p.created) / 3600 for p in pods)
        amounts = {"totalAmount": usd, "gpuAmount": usd, "cpuAmount": 0, "diskAmount": 0}
        records = [span | amounts | {"podId": pod.id} for pod in pods]
        counts = {"recordCount": len(records), "uniquePodCount": len(pods)}
        metadata = counts | {"query": query, "totals": amounts}
        return Response(200, {"records": records, "metadata": metadata})


@pytest.fixture
def runpod_api(monkeypatch):
    """The API alone, which needs no root: its pods never start."""
    with FakeRunpod() as fake:
        fake.starts = False
        for name, value in fake.environment.items():
            monkeypatch.setenv(name, value)
        yield fake


@pytest.fixture
def runpod(require, runpod_api):
    require(*sandbox.PROGRAMS, root=True)
    runpod_api.starts = True
    return runpod_api

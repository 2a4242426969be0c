"""A loopback Compute Engine and Billing Catalog, whose VMs run the real boot script.

    gcp.fail("POST .*/instances", acted_on=True)       # a lost reply
    gcp.fail("DELETE .*", error(403, "forbidden"))     # a refused delete
    gcp.preempt(gcp.live[0])

The other faults are attributes. As on Google, an operation is never done in its first answer.
"""

import re
import time
from datetime import UTC, datetime

import pytest

from launchers import keys
from tests.fakes import gcp_catalog
from tests.fakes.server import Response
from tests.fakes.vm import Vm, require_machines
from tests.fakes.vm_cloud import FakeVmCloud

PROJECT, TOKEN = "test-lab", "ya29.test-token-0123456789"
ROOT = f"https://www.googleapis.com/compute/v1/projects/{PROJECT}"
ZONES = ("us-central1-a", "us-central1-b", "us-central1-c", "europe-west4-b")


def error(status, reason, message="it went wrong"):
    errors = [{"reason": reason, "domain": "global", "message": message}]
    return Response(status, {"error": {"code": status, "message": message, "errors": errors}})


def timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


class Instance(Vm):
    def __init__(self, order, zone):
        super().__init__()
        self.order, self.zone, self.name = order, zone, order["name"]
        self.metadata = {i["key"]: i["value"] for i in order.get("metadata", {}).get("items", [])}
        self.status, self.created, self.deleted, self.ends = "PENDING", time.time(), None, None
        self.host_key = keys._generate().decode()
        self.published = False

    def shown(self):
        shown = self.order | {
            "zone": f"{ROOT}/zones/{self.zone}",
            "status": self.status,
            "creationTimestamp": timestamp(self.created),
            "networkInterfaces": [{"accessConfigs": [{"natIP": self.address or ""}]}],
        }
        ending = {"scheduling": {"terminationTimestamp": self.ends and timestamp(self.ends)}}
        return shown | ({"resourceStatus": ending} if self.ends else {})


class FakeGcp(FakeVmCloud):
    def __init__(self):
        super().__init__()
        self.firewalls = {}
        self.operations = {}
        self.page_size = 2
        self.sold_out = set()  # zones
        self.over_quota = False
        self.queues = False  # keeps Flex-start requests waiting
        self.unreachable = []  # scopes, such as "zones/us-central1-a"
        self.ignores_limits = False  # accepts a time limit and drops it
        self.ignores_deletes = False  # the operation succeeds, and the VM stays
        self.deletes_fail_with = None  # an operation's error code
        self._by_request_id = {}

    @property
    def environment(self):
        return {
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{self.url}/compute/v1/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDBILLING": f"{self.url}/",
            "CLOUDSDK_AUTH_ACCESS_TOKEN": TOKEN,
            "GOOGLE_CLOUD_PROJECT": PROJECT,
        }

    def add_instance(self, name, labels=None):
        """One that something else made. It runs nothing."""
        self.instances.append(Instance({"name": name, "labels": labels or {}}, ZONES[0]))
        return self.instances[-1]

    def preempt(self, instance):
        self._remove(instance, "compute.instances.preempted")

    def start(self, instance):
        """Give it its capacity."""
        scheduling = instance.order["scheduling"]
        if self.ignores_limits:
            scheduling.pop("terminationTime", None)
        elif "terminationTime" in scheduling:
            instance.ends = datetime.fromisoformat(scheduling["terminationTime"]).timestamp()
        else:
            instance.ends = time.time() + int(scheduling["maxRunDuration"]["seconds"])
        rules = [r for r in self.firewalls.values() if r.get("targetTags") == [instance.name]]
        if self.starts and rules and instance.order["tags"]["items"] == [instance.name]:
            user, _, key = instance.metadata["ssh-keys"].partition(":")
            gpus, script = gcp_catalog.gpus_of(instance.order), instance.metadata["startup-script"]
            instance.boot(gpus, user, key, instance.host_key, script, prepare=self.prepare)
            instance.published = instance.metadata["enable-guest-attributes"] == "TRUE"
        instance.status = "RUNNING"

    def answer(self, request):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return error(401, "authError", "Invalid Credentials")
        if request.matches("GET /v1/services/6F81-5844-456A/skus"):
            return self._page(request, "skus", gcp_catalog.SKUS, 8)
        if found := request.matches(r"GET .*/global/images/family/(common-cu129.*)"):
            return Response(200, {"name": f"{found[1]}-v20261001", "diskSizeGb": "50"})
        if not (found := request.matches(rf"(\w+) /compute/v1/projects/{PROJECT}/(.*)")):
            return error(404, "notFound", f"The resource '{request.path}' was not found")
        if (repeat := request.query.get("requestId")) in self._by_request_id:
            return self._by_request_id[repeat]
        response = self._route(request, found[1], *found[2].split("/"))
        if repeat and response and response.status == 200:
            self._by_request_id[repeat] = response
        return response or error(404, "notFound", f"The resource '{found[2]}' was not found")

    def _route(self, request, *words):
        match words:
            case "GET", "aggregated", "instances":
                return self._list(request)
            case "GET", *_, "operations", name:
                return Response(200, self.operations[name])
            case "GET", "zones", _, "operations":
                about = re.fullmatch('targetLink eq "(.*)"', request.query["filter"])[1]
                found = [
                    o for o in self.operations.values() if re.fullmatch(about, o["targetLink"])
                ]
                return self._page(request, "items", found, self.page_size)
            case "GET", "zones", zone, "machineTypes", name if zone in ZONES:
                return name in gcp_catalog.SHAPES and Response(200, gcp_catalog.SHAPES[name])
            case "GET", "global", "networks", "default":
                return Response(200, {"name": "default"})
            case method, "global", "firewalls", *name:
                return self._firewall(request, method, *name)
            case "POST", "zones", zone, "instances":
                return self._insert(request.json(), zone)
            case method, "zones", zone, "instances", name, *part:
                found = [each for each in self.live if (each.zone, each.name) == (zone, name)]
                return found and self._instance(found[0], method, *part)

    def _firewall(self, request, method, name=None):
        if method == "POST":
            name = request.json()["name"]
            if name in self.firewalls:
                return error(409, "alreadyExists")
            self.firewalls[name] = request.json() | {"creationTimestamp": timestamp(time.time())}
            return self._operation("insert", f"global/firewalls/{name}")
        if not name:
            return self._page(request, "items", list(self.firewalls.values()), self.page_size)
        if method == "DELETE" and self.firewalls.pop(name, None):
            return self._operation("delete", f"global/firewalls/{name}")
        return name in self.firewalls and Response(200, self.firewalls[name])

    def _insert(self, order, zone):
        target, scheduling = f"zones/{zone}/instances/{order['name']}", order["scheduling"]
        if any((each.zone, each.name) == (zone, order["name"]) for each in self.live):
            return error(409, "alreadyExists")
        flex = scheduling["provisioningModel"] == "FLEX_START"
        if flex and ("terminationTime" in scheduling or "maxRunDuration" not in scheduling):
            return error(400, "invalid", "Flex-start needs maxRunDuration")
        if zone in self.sold_out:
            return self._operation("insert", target, 503, "ZONE_RESOURCE_POOL_EXHAUSTED")
        if self.over_quota:
            words = "Quota 'PREEMPTIBLE_NVIDIA_H100_GPUS' exceeded.  Limit: 0.0."
            return self._operation("insert", target, 403, "QUOTA_EXCEEDED", words)
        self.instances.append(Instance(order, zone))
        response = self._operation("insert", target)
        if flex and self.queues:
            self.operations[response.body["name"]]["status"] = "RUNNING"
        else:
            self.start(self.instances[-1])
        return response

    def _instance(self, instance, method, part=None):
        if method == "DELETE":
            target = f"zones/{instance.zone}/instances/{instance.name}"
            if self.deletes_fail_with:
                return self._operation("delete", target, 503, self.deletes_fail_with)
            if self.ignores_deletes:
                return self._operation("delete", target)
            return self._remove(instance, "delete")
        if part == "getGuestAttributes":
            kind, value = keys._public(instance.host_key).split()
            items = [{"namespace": "hostkeys", "key": kind, "value": value}]
            return instance.published and Response(200, {"queryValue": {"items": items}})
        if part == "serialPort":
            return Response(200, {"contents": instance.sandbox.console if instance.sandbox else ""})
        return Response(200, instance.shown())

    def _list(self, request):
        label = re.fullmatch(r"labels\.(.*):\*", request.query["filter"])[1]
        ours = [each for each in self.live if label in each.order["labels"]]
        page = self._page(request, "items", ours, self.page_size)
        scopes = {f"zones/{zone}": {"warning": {"code": "NO_RESULTS_ON_PAGE"}} for zone in ZONES}
        for zone in {each.zone for each in page.body["items"]}:
            shown = [each.shown() for each in page.body["items"] if each.zone == zone]
            scopes[f"zones/{zone}"] = {"instances": shown}
        return Response(200, page.body | {"items": scopes, "unreachables": self.unreachable})

    def _page(self, request, key, items, size):
        start = int(request.query.get("pageToken", 0))
        more = {"nextPageToken": str(start + size)} if start + size < len(items) else {}
        return Response(200, {key: items[start : start + size]} | more)

    def _operation(self, kind, target, status=None, code=None, message="it went wrong"):
        name = f"operation-{len(self.operations)}"
        begun = {"name": name, "operationType": kind, "targetLink": f"{ROOT}/{target}"}
        if target.startswith("zones/"):
            begun["zone"] = f"{ROOT}/zones/{target.split('/')[1]}"
        errors = {"errors": [{"code": code, "message": message}]}
        failed = {"httpErrorStatusCode": status, "error": errors} if code else {}
        self.operations[name] = begun | failed | {"status": "DONE"}
        return Response(200, begun | {"status": "RUNNING"})

    def _remove(self, instance, kind):
        with self.lock:
            instance.power_off()
            instance.deleted = time.time()
            return self._operation(kind, f"zones/{instance.zone}/instances/{instance.name}")

    def tick(self):
        for instance in self.live:
            if instance.ends and time.time() >= instance.ends:
                self._remove(instance, "compute.instances.deferredDelete")


@pytest.fixture
def gcp_api(monkeypatch):
    """The API alone, which needs no root: its VMs never boot."""
    import launchers.gcp.api  # noqa: F401  # so that no test's clock counts the import

    with FakeGcp() as fake:
        for name, value in fake.environment.items():
            monkeypatch.setenv(name, value)
        yield fake


@pytest.fixture
def gcp(require, gcp_api):
    require_machines(require)
    gcp_api.starts = True
    return gcp_api

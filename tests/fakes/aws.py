"""A loopback AWS: moto, behind a proxy that corrects it, with instances that run their user data.

Requests are matched by action:

    aws.fail("POST /RunInstances", acted_on=True)                 # a lost reply
    aws.fail("POST /Terminate.*", error("UnauthorizedOperation"))
    aws.end(aws.live[0], "Server.SpotInstanceTermination")

The other faults are attributes.
"""

import base64
import functools
import json
import re
import shlex
import time
from urllib.parse import parse_qsl, urlencode

import pytest
import yaml

from tests.fakes.server import Response
from tests.fakes.vm import Vm, require_machines
from tests.fakes.vm_cloud import FakeVmCloud

ACCOUNT, KEY_ID, SECRET = "123456789012", "AKIATESTTESTTEST", "test-secret-0123456789"
REGIONS = ("us-east-1", "us-east-2", "us-west-2", "eu-north-1")
TYPES = {"p5.4xlarge": ("NVIDIA H100 80GB HBM3", 7.0), "g6e.2xlarge": ("NVIDIA L40S", 2.25)}
IMAGE = "ami-0123456789abcdef0"
STATE_CODES = {"running": 16, "shutting-down": 32, "terminated": 48, "stopped": 80}


def error(code, status=400, message="it went wrong"):
    errors = f"<Errors><Error><Code>{code}</Code><Message>{message}</Message></Error></Errors>"
    return Response(status, f"<Response>{errors}</Response>", {"Content-Type": "text/xml"})


def xml(action, body):
    text = f"<{action}Response>{body}</{action}Response>"
    return Response(200, text, {"Content-Type": "text/xml"})


def items(name, rows):
    fields = ("".join(f"<{key}>{value}</{key}>" for key, value in row.items()) for row in rows)
    return f"<{name}>{''.join(f'<item>{each}</item>' for each in fields)}</{name}>"


@functools.cache
def moto(service):
    from moto.moto_server.werkzeug_app import create_backend_app

    return create_backend_app(service).test_client()


def backend(region):
    from moto.ec2.models import ec2_backends

    return ec2_backends[ACCOUNT][region]


class Instance(Vm):
    def __init__(self, model, order, region):
        super().__init__()
        self.model, self.order, self.region, self.id = model, order, region, model.id
        self.user_data = base64.b64decode(order.get("UserData", "")).decode()
        self.group = order.get("NetworkInterface.1.SecurityGroupId.1")
        self.created, self.visible_from, self.deleted, self.reason = time.time(), 0, None, None

    def become(self, state):
        self.model._state.name, self.model._state.code = state, STATE_CODES[state]


class FakeAws(FakeVmCloud):
    def __init__(self):
        super().__init__()
        self.sold_out = set()  # regions and zones
        self.vcpu_quota = 64
        self.appear_after = 0  # seconds for which a new instance is in no answer
        self.slow_to_end = False  # leaves instances shutting down, until `end`
        self.page_size = 1000  # moto loses its place if a list changes between pages
        self.barred = set()  # regions
        self._by_token = {}
        self._used = set()

    def clear(self):
        super().clear()
        for region in self._used:  # quicker than making moto's regions anew
            backend(region).reservations.clear()
            for groups in backend(region).groups.values():
                for group in [g for g in groups.values() if g.name != "default"]:
                    del groups[group.id]

    @property
    def environment(self):
        keys = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
        return keys | {"AWS_ENDPOINT_URL": self.url}

    @property
    def groups(self):
        vpcs = [groups for region in self._used for groups in backend(region).groups.values()]
        return [group for groups in vpcs for group in groups.values() if group.name != "default"]

    def end(self, instance, reason="Client.UserInitiatedShutdown"):
        from moto.ec2.models.instances import StateReason

        with self.lock:
            instance.power_off()
            instance.become("terminated")
            instance.model.state_reason = StateReason(reason, reason)
            instance.deleted, instance.reason = time.time(), reason

    def dispatch(self, request):
        if target := request.headers.get("X-Amz-Target"):
            request.query = request.json() | {"Action": target.rpartition(".")[2]}
        else:
            request.query = dict(parse_qsl(request.body.decode()))
        request.path = f"/{request.query['Action']}"
        return super().dispatch(request)

    def answer(self, request):
        key, _, region, service = request.headers["Authorization"].split("=")[1].split("/")[:4]
        if key != KEY_ID:
            body = "<Error><Code>InvalidClientTokenId</Code><Message>Invalid.</Message></Error>"
            return Response(403, f"<ErrorResponse>{body}</ErrorResponse>")
        if region in self.barred:
            return error("UnauthorizedOperation", 403)
        self._used |= {region} if service == "ec2" else set()

        def forward(**changes):
            headers = {name: request.headers[name] for name in ("Authorization", "Content-Type")}
            body = urlencode(request.query | changes)
            reply = moto(service).post("/", data=body, headers=headers)
            return Response(reply.status_code, reply.text, {"Content-Type": "text/xml"})

        correct = getattr(self, f"_{request.query['Action']}", None)
        return correct(request.query, region, forward) if correct else forward()

    def _RunInstances(self, order, region, forward):
        if "DryRun" in order:
            return error("DryRunOperation", 412)
        subnet, token = order["NetworkInterface.1.SubnetId"], order["ClientToken"]
        if earlier := self._by_token.get((subnet, token)):
            return earlier[1] if earlier[0] == order else error("IdempotentParameterMismatch")
        if len(base64.b64decode(order["UserData"])) > 16384:
            return error("InvalidParameterValue", message="User data is limited to 16384 bytes")
        if self.sold_out & {region, backend(region).get_subnet(subnet).availability_zone}:
            return error("InsufficientInstanceCapacity", 500)
        if not self.vcpu_quota:
            return error("VcpuLimitExceeded", message="You have requested more vCPU capacity")
        response = forward()
        if found := re.search("<instanceId>(.*?)<", response.body):
            self._by_token[subnet, token] = order, response
            self._launch(Instance(backend(region).get_instance(found[1]), order, region))
        return response

    def _launch(self, instance):
        self.instances.append(instance)
        instance.visible_from = time.time() + self.appear_after
        instance.become("running")
        group = backend(instance.region).get_security_group_from_id(instance.group)
        if self.starts and any(int(rule.from_port) == 22 for rule in group.ingress_rules):
            config = yaml.safe_load(instance.user_data)
            [script] = config["write_files"]
            assert instance.user_data.startswith("#cloud-config\n")
            assert script["path"].startswith("/var/lib/cloud/scripts/per-boot/")
            instance.boot(
                [TYPES[instance.order["InstanceType"]][0]],
                "ubuntu",
                config["ssh_authorized_keys"][0],
                config["ssh_keys"]["ed25519_private"],
                script["content"],
                "\n".join(map(shlex.join, config["bootcmd"])),
                self._as_amazons_image,
            )
        for interface in instance.model.nics.values():  # moto's own address would be a real one
            interface.public_ip = instance.address

    def _as_amazons_image(self, machine):
        machine.install("docker")
        machine.install("nvidia-ctk")
        if self.prepare:
            self.prepare(machine)

    def _DescribeInstances(self, query, region, forward):
        reservations = backend(region).reservations
        young = {each.id for each in self.instances if time.time() < each.visible_from}
        hidden = [key for key, each in reservations.items() if each.instances[0].id in young]
        kept = {key: reservations.pop(key) for key in hidden}
        response = forward(MaxResults=self.page_size)
        reservations.update(kept)
        return response

    def _TerminateInstances(self, query, region, forward):
        visible = [each for each in self.instances if time.time() >= each.visible_from]
        if not (found := [each for each in visible if each.id == query["InstanceId.1"]]):
            return error("InvalidInstanceID.NotFound")
        state = "terminated" if found[0].deleted else "shutting-down"
        if not found[0].deleted:
            found[0].become(state) if self.slow_to_end else self.end(found[0])
        row = {"instanceId": found[0].id, "currentState": f"<name>{state}</name>"}
        return xml("TerminateInstances", items("instancesSet", [row]))

    def _DeleteSecurityGroup(self, query, region, forward):
        in_use = any(each.group == query["GroupId"] for each in self.live)
        return error("DependencyViolation") if in_use else forward()

    def _DescribeRegions(self, *_):
        return xml("DescribeRegions", items("regionInfo", [{"regionName": r} for r in REGIONS]))

    def _DescribeImages(self, query, *_):
        disk = {"deviceName": "/dev/sda1", "ebs": "<volumeSize>75</volumeSize>"}
        image = f"<rootDeviceName>/dev/sda1</rootDeviceName>{items('blockDeviceMapping', [disk])}"
        found = f"<item>{image}</item>" if query["ImageId.1"] == IMAGE else ""
        return xml("DescribeImages", f"<imagesSet>{found}</imagesSet>")

    def _DescribeSpotPriceHistory(self, *_):
        rows = [{"spotPrice": price} for price in ("2.5", "3.0", "2.0")]
        return xml("DescribeSpotPriceHistory", items("spotPriceHistorySet", rows))

    def _GetConsoleOutput(self, query, *_):
        [box] = [each.sandbox for each in self.instances if each.id == query["InstanceId"]]
        console = base64.b64encode(box.console.encode() if box else b"").decode()
        return xml("GetConsoleOutput", f"<output>{console}</output>")

    def _GetParameter(self, *_):
        return Response(200, {"Parameter": {"Value": IMAGE}})

    def _GetServiceQuota(self, *_):
        return Response(200, {"Quota": {"Value": self.vcpu_quota}})

    def _GetProducts(self, query, *_):
        terms = {each["Field"]: each["Value"] for each in query["Filters"]}
        rate = {"pricePerUnit": {"USD": str(TYPES[terms["instanceType"]][1])}}
        product = {"terms": {"OnDemand": {"offer": {"priceDimensions": {"hourly": rate}}}}}
        return Response(200, {"PriceList": [json.dumps(product)]})

    def tick(self):
        with self.lock:
            for instance in self.live:
                if not instance.powered_itself_off:
                    continue
                if instance.order["InstanceInitiatedShutdownBehavior"] == "terminate":
                    self.end(instance, "Client.InstanceInitiatedShutdown")
                else:
                    instance.become("stopped")


@pytest.fixture
def aws_api(monkeypatch):
    """The API alone, which needs no root: its instances never boot."""
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    moto("ec2")
    with FakeAws() as fake:
        for name, value in fake.environment.items():
            monkeypatch.setenv(name, value)
        yield fake


@pytest.fixture
def aws(require, aws_api):
    require_machines(require)
    aws_api.starts = True
    return aws_api

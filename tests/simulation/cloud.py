"""A provider on a virtual clock, which keeps the true bill and misbehaves as its faults allow."""

import json
import tarfile
from dataclasses import dataclass, field

from launchers.contract import Phase, Price, Resource, Status
from launchers.errors import BadMachine, NoCapacity, Refused, Unreachable
from workloads import job as files
from workloads.records import RECORDS_FILE, encode

NEVER = float("inf")
QUOTED_PRICE = 4.0


@dataclass
class Faults:
    """Each is a chance."""

    unanswered: float = 0  # a 429 or 5xx: the call did nothing
    lost_reply: float = 0  # the call took effect, and its answer was lost
    no_capacity: float = 0
    late: float = 0  # the machine shows only late in the settling time
    very_late: float = 0  # or after it, which breaks the launcher's promise
    dearer: float = 0
    wrong_location: float = 0
    queued: float = 0
    never_boots: float = 0
    slow: float = 0
    preempted: float = 0
    crashes: float = 0
    slow_delete: float = 0
    refused_delete: float = 0
    refused_self_delete: float = 0
    naps: float = 0  # for each hundred steps: the laptop sleeps, and wakes with no network


@dataclass
class Machine:
    resource: Resource
    visible: float = 0
    admitted: float = 0
    booted: float = NEVER
    preempted: float = NEVER
    deleted: float = NEVER
    self_deletes: bool = False
    very_late: bool = False
    noticed: bool = False
    hold: float = 0
    started: float = NEVER
    finished: float = NEVER
    lines: list = field(default_factory=list)  # (when it is written, bytes)

    @property
    def ends(self):
        by_itself = min(self.resource.deadline, self.finished + self.hold) + 20
        return min(self.preempted, self.deleted, by_itself if self.self_deletes else NEVER)

    def billed_seconds(self, now):
        return max(0, min(now, self.ends) - self.admitted)


def score(id):
    return -1 - id / 1024


class Cloud:
    settle_seconds = 90

    def __init__(self, world, faults):
        self.world, self.faults, self.random = world, faults, world.random
        self.machines = []
        self.refuses_every_delete = False

    def happens(self, fault):
        return self.random.random() < getattr(self.faults, fault)

    def call(self, effect):
        self.world.may_die()
        self.world.now += self.random.uniform(0.1, 2)
        if self.happens("unanswered") or self.world.offline:
            raise Unreachable("HTTP 503")
        answer = effect()
        self.world.may_die()
        if self.happens("lost_reply"):
            raise Unreachable("the connection dropped")
        return answer

    def listed(self, name=None):
        now = self.world.now
        found = [m for m in self.machines if m.visible <= now < m.ends]
        return [m for m in found if name in (None, m.resource.name)]

    def account(self):
        if self.world.offline:
            raise Unreachable("no network")
        return "the lab"

    def price(self, platform, location):
        return Price(QUOTED_PRICE, "catalogue", "2027-01-01")

    def submit(self, job):
        self.call(lambda: self._create(job))
        if self.machines[-1].very_late:
            raise Unreachable("timed out")

    def _create(self, job):
        if self.happens("no_capacity"):
            raise NoCapacity("sold out")
        now, between = self.world.now, self.random.uniform
        location = "elsewhere" if self.happens("wrong_location") else job.location
        price = QUOTED_PRICE * (1.6 if self.happens("dearer") else 1)
        who = job.name, job.name, location, job.owner, job.run
        machine = Machine(Resource("runpod", "pod", *who, job.deadline, now, price))
        machine.very_late = self.happens("very_late")
        delay = between(100, 400) if machine.very_late else between(0, 85) * self.happens("late")
        machine.visible = now + delay
        queued = self.happens("queued") and not delay
        machine.admitted = now + queued * between(0, 300)
        if not self.happens("never_boots"):
            machine.booted = machine.admitted + delay + between(30, 200)
        if self.happens("preempted"):
            machine.preempted = min(job.deadline, machine.visible + between(0, 600))
        machine.self_deletes = machine.booted < NEVER and not self.happens("refused_self_delete")
        machine.hold = job.hold_seconds
        self.machines.append(machine)

    def observe(self, job):
        return self.call(lambda: self._status(job))

    def _status(self, job):
        if not (machines := self.listed(job.name)):
            return Status(Phase.GONE)
        machine, now = machines[0], self.world.now
        if machine.resource.location != job.location:
            raise BadMachine("it is in the wrong place")
        marks = machine.admitted, machine.booted, machine.started, machine.finished
        phase = list(Phase)[sum(mark <= now for mark in marks)]
        return Status(phase, job.name, job.location, machine.resource.usd_per_hour, 0)

    def start(self, job):
        self.call(lambda: self._start(job))

    def _start(self, job):
        machine = self._reach(job)
        assert machine.resource.location == job.location, "variants went to the wrong place"
        if machine.started < NEVER:
            return
        with tarfile.open(job.bundle) as bundle:
            spec = json.load(bundle.extractfile(files.JOB_FILE))
            scored = json.load(bundle.extractfile(files.SCORED_FILE))
            spans = [json.loads(line) for line in bundle.extractfile(files.SPANS_FILE)]
        ids = [each[0] for span in spans for each in span["variants"] if each[0] not in scored]
        pace = self.world.seconds_a_variant * (8 if self.happens("slow") else 1)
        records = [(0, "phase", {"name": "weights"}), (20, "phase", {"name": "scoring"})]
        for id in ids * ("scoring" in spec["workloads"]):
            one = {"ids": [id], "ref": [-1.0], "alt": [score(id)], "windows": 2, "tokens": 768}
            records.append((pace, "scores", one))
        records += [(1, "done", {"workload": workload}) for workload in spec["workloads"]]
        if self.happens("crashes"):
            failure = 1, "failed", {"message": "the GPU fell off the bus", "retry": True}
            records[self.random.randrange(len(records)) :] = [failure]
        machine.started = machine.finished = self.world.now
        for seconds, kind, fields in records:
            machine.finished += seconds
            line = encode({"kind": kind, "time": machine.finished, **fields})
            machine.lines.append((machine.finished, line))

    def fetch(self, job, file, offset):
        return self.call(lambda: self._read(job, file)[offset:])

    def _read(self, job, file):
        machine = self._reach(job)
        data = b"".join(line for when, line in machine.lines if when <= self.world.now)
        if self.world.now < machine.finished:
            data = data[: len(data) - self.random.choice([0, 0, 7])]  # caught in mid-write
        return data if file == RECORDS_FILE else b""

    def _reach(self, job):
        if not (machines := self.listed(job.name)):
            raise Unreachable("no route to host")
        return machines[0]

    def diagnose(self, job):
        return "the image would not unpack"

    def terminate(self, job):
        return self.call(lambda: self._delete(job.name))

    def delete(self, resource):
        return self.call(lambda: self._delete(resource.name))

    def _delete(self, name):
        for machine in self.listed(name):
            if self.refuses_every_delete or self.happens("refused_delete"):
                raise Refused("access denied")
            machine.noticed = True
            delay = self.random.uniform(0, 60) * self.happens("slow_delete")
            machine.deleted = min(machine.deleted, self.world.now + delay)
        return not self.listed(name)

    def list_owned(self):
        return self.call(lambda: [machine.resource for machine in self.listed()])

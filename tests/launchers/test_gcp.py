"""Google's own clients on the wire: orders, limits, errors, prices, and what is left afterwards."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime

import pytest
from pydantic import ValidationError

from launchers import retries
from launchers.contract import Phase, Verdict
from launchers.errors import BadMachine, NoCapacity, NoCredentials, Refused, Unreachable
from launchers.gcp import provider
from launchers.gcp.platform import GcpPlatform
from launchers.platforms import ListPrice
from tests.fakes.gcp import PROJECT, TOKEN, error
from tests.fakes.server import FOR_EVER, Response
from tests.launchers.conftest import A3
from tests.waiting import wait_for

INSERT, DELETE, LIST = "POST .*/instances", "DELETE .*/instances/.*", "GET .*/aggregated/instances"
ZONE = A3.locations[0]


def changed(**fields):
    return GcpPlatform(**A3.model_dump() | fields)


T4 = changed(machine_type="n1-standard-8", accelerator="nvidia-tesla-t4", provisioning="on-demand")
FLEX = changed(provisioning="flex-start", queue_minutes=30)


@pytest.fixture
def fake(gcp_api):
    return gcp_api


@pytest.fixture
def site(gcp_api_site):
    return gcp_api_site


def test_a_spot_vm_has_a_deadline_no_identity_and_only_port_22(fake, instance, job):
    order, [rule] = instance.order, fake.firewalls.values()
    assert datetime.fromisoformat(order["scheduling"].pop("terminationTime")).timestamp() == int(
        job.deadline
    )
    assert order["scheduling"] == {
        "provisioningModel": "SPOT",
        "instanceTerminationAction": "DELETE",
        "onHostMaintenance": "TERMINATE",
        "automaticRestart": False,
    }
    assert not {"serviceAccounts", "guestAccelerators"} & set(order)
    assert order["disks"][0]["autoDelete"]
    assert instance.metadata["block-project-ssh-keys"] == "TRUE"
    assert rule["allowed"] == [{"IPProtocol": "tcp", "ports": ["22"]}]
    assert rule["targetTags"] == order["tags"]["items"] == [job.name]
    for secret in (TOKEN, "PRIVATE KEY", "poweroff"):
        assert secret not in json.dumps(order)


def test_an_on_demand_shape_can_have_an_accelerator(fake, site):
    site.launcher.submit(site.job(platform=T4))
    order = fake.instances[0].order
    assert order["scheduling"]["provisioningModel"] == "STANDARD"
    assert order["guestAccelerators"] == [
        {"acceleratorType": f"zones/{ZONE}/acceleratorTypes/nvidia-tesla-t4", "acceleratorCount": 1}
    ]


def test_flex_start_ends_by_the_deadline_however_long_it_queues(fake, site, monkeypatch):
    monkeypatch.setattr(provider, "QUEUE_SECONDS", 0.01)
    fake.queues, job = True, site.job(platform=FLEX, deadline=time.time() + 7200)
    site.launcher.submit(job)
    assert site.launcher.observe(job).phase is Phase.QUEUED
    order = fake.instances[0].order
    queue = int(order["params"]["requestValidForDuration"]["seconds"])
    run = int(order["scheduling"]["maxRunDuration"]["seconds"])
    assert queue == 1800 and job.deadline - 180 < time.time() + queue + run <= job.deadline
    fake.start(fake.instances[0])
    site.reach(job, Phase.BOOTING)


def test_a_deadline_too_near_for_flex_start_is_refused_first(fake, site):
    with pytest.raises(Refused, match="--max-cost"):
        site.launcher.submit(site.job(platform=FLEX, deadline=time.time() + 2000))
    assert not fake.calls("POST .*")


def test_a_time_limit_that_cannot_be_read_back_is_not_relied_on(fake, launcher, job):
    fake.ignores_limits = True
    launcher.submit(job)
    with pytest.raises(BadMachine, match="does not confirm"):
        launcher.observe(job)
    assert wait_for(lambda: launcher.terminate(job)) and not fake.live


def test_a_time_limit_after_the_deadline_is_not_relied_on(site, job, instance):
    instance.ends += 600
    with pytest.raises(BadMachine, match="does not confirm"):
        site.reach(job, Phase.READY)


@pytest.mark.parametrize(
    ("fault", "raised", "words"),
    [
        ({"sold_out": {ZONE}}, NoCapacity, f"no a3-highgpu-1g in {ZONE}"),
        ({"over_quota": True}, Refused, "PREEMPTIBLE_NVIDIA_H100_GPUS.* in us-central1,"),
        (error(403, "quotaExceeded", "Quota 'GPUS_ALL_REGIONS'"), Refused, "ALL.*us-central1,"),
        (error(403, "forbidden", "Required 'compute.instances.create'"), Refused, "Required"),
        (error(403, "rateLimitExceeded", "Slow down"), NoCapacity, "Slow down"),
    ],
)
def test_a_refusal_leaves_nothing(fake, launcher, job, monkeypatch, fault, raised, words):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.05)
    if isinstance(fault, dict):
        vars(fake).update(fault)
    else:
        fake.fail(INSERT, fault, times=FOR_EVER)
    with pytest.raises(raised, match=words):
        launcher.submit(job)
    assert fake.calls("POST .*/firewalls") and not (fake.instances or fake.firewalls)


def test_a_refusal_that_leaves_its_rule_is_not_one(fake, launcher, job):
    fake.sold_out = {ZONE}
    fake.fail("DELETE .*", error(403, "forbidden"))
    with pytest.raises(Unreachable, match="may be left"):
        launcher.submit(job)
    assert launcher.terminate(job) and not fake.firewalls


@pytest.mark.parametrize("what", ["instances", "firewalls"])
@pytest.mark.parametrize("reply", [None, error(503, "backendError"), Response(502, "<html>")])
def test_a_lost_reply_is_asked_again_under_the_same_id(fake, launcher, job, what, reply):
    fake.fail(f"POST .*/{what}", reply, acted_on=True)
    launcher.submit(job)
    first, second = fake.calls(f"POST .*/{what}")
    assert first.query["requestId"] == second.query["requestId"]
    assert (len(fake.instances), len(fake.firewalls)) == (1, 1)


@pytest.mark.parametrize("then", [INSERT, "GET .*/zones/.*/operations/.*"])
def test_a_refusal_after_an_unknown_outcome_proves_nothing(fake, launcher, job, then):
    fake.fail(INSERT, acted_on=True)
    fake.fail(then, error(403, "forbidden"))
    with pytest.raises(Unreachable):
        launcher.submit(job)
    assert wait_for(lambda: launcher.terminate(job)) and not (fake.live or fake.firewalls)


def test_an_internal_error_in_a_create_proves_nothing(fake, launcher, job):
    failed = {"httpErrorStatusCode": 503, "error": {"errors": [{"code": "INTERNAL_ERROR"}]}}
    fake.fail("GET .*/zones/.*/operations/.*", Response(200, failed | {"status": "DONE"}))
    with pytest.raises(Unreachable):
        launcher.submit(job)
    assert wait_for(lambda: launcher.terminate(job)) and not (fake.live or fake.firewalls)


def test_a_finished_delete_is_believed_only_when_the_vm_has_gone(fake, launcher, job, instance):
    fake.ignores_deletes = True
    assert not any(launcher.terminate(job) for _ in range(3))
    fake.ignores_deletes = False
    assert wait_for(lambda: launcher.terminate(job)) and not (fake.live or fake.firewalls)


def test_a_delete_that_fails_in_its_operation_is_an_error(fake, launcher, job, instance):
    fake.deletes_fail_with = "INTERNAL_ERROR"
    with pytest.raises(Unreachable, match="went wrong"):
        wait_for(lambda: launcher.terminate(job))


def test_an_unpublished_host_key_is_not_asked_for_at_every_look(fake, site, job, instance):
    instance.address = "127.0.0.1"
    wait_for(lambda: "not published" in site.launcher.observe(job).detail)
    assert {site.launcher.observe(job).phase for _ in range(5)} == {Phase.BOOTING}
    assert len(fake.calls("GET .*/getGuestAttributes")) == 1


def test_a_stopped_vm_must_still_be_deleted(site, job, instance):
    instance.status = "TERMINATED"
    with pytest.raises(BadMachine, match="TERMINATED"):
        site.reach(job, Phase.GONE)
    assert [each.kind for each in site.launcher.list_owned()] == ["VM", "firewall rule"]


def test_pre_emption_is_named(fake, site, job, instance):
    fake.preempt(instance)
    assert "pre-empted" in site.reach(job, Phase.GONE).detail
    assert site.launcher.terminate(job) and not fake.firewalls


@pytest.mark.parametrize("reply", [error(401, "authError"), Response(404, "<html>"), None])
def test_a_failure_to_ask_is_never_gone(fake, site, job, instance, reply):
    fake.fail("GET .*", reply, times=FOR_EVER)
    site.reopen()
    with pytest.raises((Refused, Unreachable)):
        site.launcher.observe(job)


def test_an_unreachable_zone_fails_the_listings_that_need_it(fake, site, job, instance):
    fake.unreachable = ["zones/europe-west4-b"]
    site.reopen()
    assert site.launcher.observe(job).phase is Phase.BOOTING
    with pytest.raises(Unreachable, match="europe-west4-b"):
        site.launcher.list_owned()
    fake.unreachable = ["regions/us-central1"]
    with pytest.raises(Unreachable, match="us-central1"):
        site.launcher.terminate(job)


def test_only_what_this_tool_made_is_listed_on_any_page(fake, site):
    fake.add_instance("study-lookalike")
    fake.add_instance("study-half-labelled", {"study-owner": "someone"})
    for name, description in (("study-a", ""), ("study-b", "[1]"), ("study-c", '"text"')):
        fake.firewalls[name] = {"name": name, "description": description}
    jobs = [site.job() for _ in range(3)]
    for job in jobs:
        site.launcher.submit(job)
    owned = site.launcher.list_owned()
    assert sorted(each.name for each in owned) == sorted(2 * [job.name for job in jobs])
    quoted = site.launcher.price(A3, ZONE).usd_per_hour
    assert owned[0].usd_per_hour == pytest.approx(quoted, abs=1e-6)


@pytest.mark.parametrize(
    ("platform", "machine"),
    [
        (A3, 26 * 0.02 + 234 * 0.002 + 5.25 + 750 * 0.073 / 730),
        (FLEX, 26 * 0.01 + 234 * 0.001 + 4.2 + 750 * 0.146 / 730),
        (T4, 8 * 0.03 + 30 * 0.004 + 0.35),
    ],
)
def test_a_price_is_the_sum_of_its_parts_and_is_remembered(fake, site, platform, machine):
    price = site.launcher.price(platform, ZONE)
    assert price.usd_per_hour == pytest.approx(machine + 200 * 0.219 / 730 + 0.005)
    asked = len(fake.requests)
    site.reopen()
    assert (site.launcher.price(platform, ZONE), len(fake.requests)) == (price, asked)


@pytest.mark.parametrize("cause", ["forbidden", "a part is not sold", "no endpoint"])
def test_without_the_catalog_the_list_price_is_used(fake, launcher, monkeypatch, cause):
    platform = changed(list_price=ListPrice(usd_per_hour=6, date=date(2026, 10, 9)))
    if cause == "forbidden":
        fake.fail("GET .*/skus", error(403, "forbidden"))
    elif cause == "no endpoint":
        monkeypatch.delenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDBILLING")
        monkeypatch.setattr("launchers.gcp.prices._catalog", pytest.fail)
    price = launcher.price(platform, "europe-west4-b" if "part" in cause else ZONE)
    assert price.usd_per_hour == pytest.approx(6 + 200 * 0.17 / 730 + 0.005)
    assert (price.source, price.date) == ("list price in the config", "2026-10-09")


def test_checks_tell_failed_from_not_checkable(launcher):
    def verdicts(**fields):
        return {each.subject: each.verdict for each in launcher.check(changed(**fields))}

    assert verdicts()["quota"] is Verdict.NOT_CHECKABLE
    for subject, fields in (
        ("machine type", {"machine_type": "a9-none"}),
        ("machine type", {"gpus": 2}),
        ("boot image", {"boot_image": "projects/p/global/images/family/withdrawn"}),
        ("network", {"network": "lab"}),
    ):
        assert (verdicts()[subject], verdicts(**fields)[subject]) == (Verdict.OK, Verdict.FAILED)


@pytest.mark.parametrize(
    "fields",
    [
        {"locations": ["us-central1"]},
        {"queue_minutes": 10},
        {"provisioning": "flex-start", "queue_minutes": 121},
        {"machine_type": "a3/../b"},
        {"ssh_from": ["anywhere"]},
    ],
)
def test_settings_that_google_would_refuse_are_refused_first(fields):
    with pytest.raises(ValidationError):
        changed(**fields)


@pytest.mark.parametrize("variable", ["CLOUDSDK_CORE_PROJECT", "GCP_PROJECT"])
def test_a_project_and_a_bare_endpoint_are_enough(fake, launcher, monkeypatch, variable):
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", fake.url)
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT")
    with pytest.raises(NoCredentials, match="GOOGLE_CLOUD_PROJECT"):
        launcher.account()
    monkeypatch.setenv(variable, PROJECT)
    assert launcher.account() == f"project {PROJECT}"


@pytest.mark.parametrize("token", ["ya29.expired", "ya29.two\nlines"])
def test_a_bad_token_is_refused_without_being_shown(launcher, monkeypatch, token):
    monkeypatch.setenv("CLOUDSDK_AUTH_ACCESS_TOKEN", token)
    with pytest.raises(Refused) as raised:
        launcher.account()
    assert raised.type is not NoCredentials and "ya29" not in str(raised.value)


@pytest.mark.parametrize("text", ["", "[]", '{"type": "authorized_user"}', None])
def test_a_broken_credentials_file_is_named(launcher, monkeypatch, tmp_path, text):
    monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    if text is not None:
        (tmp_path / "key.json").write_text(text)
    with pytest.raises(Refused, match=r"key\.json"):
        launcher.account()


def test_fifty_vms_share_listings_and_one_price(fake, site):
    fake.page_size, launcher, jobs = 500, site.launcher, [site.job() for _ in range(50)]
    fake.fail(INSERT, error(403, "rateLimitExceeded"), times=20)
    with ThreadPoolExecutor(50) as pool:
        list(pool.map(launcher.submit, jobs))
        assert {status.phase for status in pool.map(launcher.observe, jobs)} == {Phase.BOOTING}
        assert len(fake.calls(LIST)) < 10 and len(fake.calls("GET .*/machineTypes/.*")) == 1
        assert all(pool.map(lambda job: wait_for(lambda: launcher.terminate(job)), jobs))
    assert (len(fake.instances), fake.live, fake.firewalls) == (50, [], {})
    assert len(fake.calls(DELETE)) == 50

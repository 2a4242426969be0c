"""boto3 on the wire: orders, tokens, errors, prices, and what is left afterwards."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from launchers import retries
from launchers.aws.platform import AwsPlatform
from launchers.contract import Asset, Phase, Verdict
from launchers.errors import BadMachine, NoCapacity, NoCredentials, Refused, Unreachable
from launchers.keys import Keys
from launchers.platforms import ListPrice
from tests.fakes.aws import ACCOUNT, SECRET, error
from tests.fakes.server import FOR_EVER, Response
from tests.launchers.conftest import P5
from tests.waiting import wait_for

RUN, TERMINATE, LIST = "POST /RunInstances", "POST /TerminateInstances", "POST /DescribeInstances"
EXTRAS = (200 * 0.08 + 375 * 0.04) / 730 + 0.005


def changed(**fields):
    return AwsPlatform(**P5.model_dump() | fields)


@pytest.fixture
def fake(aws_api):
    return aws_api


@pytest.fixture
def site(aws_api_site):
    return aws_api_site


def test_an_instance_is_locked_down_and_tagged_at_creation(fake, instance, job):
    order, [group] = instance.order, fake.groups
    expected = {
        "InstanceInitiatedShutdownBehavior": "terminate",
        "MetadataOptions.HttpTokens": "required",
        "MetadataOptions.HttpPutResponseHopLimit": "1",
        "BlockDeviceMapping.1.DeviceName": "/dev/sda1",
        "BlockDeviceMapping.1.Ebs.VolumeType": "gp3",
        "BlockDeviceMapping.1.Ebs.Encrypted": "true",
        "BlockDeviceMapping.1.Ebs.DeleteOnTermination": "true",
    }
    assert {key: order[key] for key in expected} == expected
    assert not [key for key in order if key.startswith(("Iam", "KeyName", "InstanceMarket"))]
    tagged = {value for key, value in order.items() if key.endswith(".ResourceType")}
    assert tagged == {"instance", "volume", "network-interface"}
    assert not fake.calls("POST /CreateTags")
    assert [(int(r.from_port), int(r.to_port)) for r in group.ingress_rules] == [(22, 22)]
    for secret in (SECRET, Keys.read(job.home).client_private.splitlines()[3]):
        assert secret not in instance.user_data


def test_spot_is_asked_for_once_and_its_pre_emption_named(fake, site):
    job = site.job(platform=changed(provisioning="spot"))
    site.launcher.submit(job)
    site.reach(job, Phase.BOOTING)
    order = fake.instances[0].order
    assert order["InstanceMarketOptions.SpotOptions.SpotInstanceType"] == "one-time"
    fake.end(fake.instances[0], "Server.SpotInstanceTermination")
    assert "pre-empted" in site.reach(job, Phase.GONE).detail
    assert site.launcher.terminate(job) and not fake.groups


def test_user_data_has_room_to_spare_and_is_refused_first_if_not(fake, site):
    site.launcher.submit(site.job(assets=(Asset("0" * 64, url="https://hub/" + "w" * 1000),)))
    assert len(fake.instances[0].user_data.encode()) < 16384
    with pytest.raises(Refused, match="too long"):
        site.launcher.submit(site.job(assets=(Asset("0" * 64, url="w" * 9000),)))
    assert len(fake.groups) == 1


def test_each_zone_is_tried_once_with_a_token_of_its_own(fake, launcher, job):
    fake.sold_out = {"us-east-1a", "us-east-1b"}
    launcher.submit(job)
    tokens = [call.query["ClientToken"] for call in fake.calls(RUN)]
    assert (len(tokens), len(set(tokens)), len(fake.instances)) == (3, 3, 1)


@pytest.mark.parametrize("reply", [None, error("InternalError", 500), Response(502, "<html>")])
def test_a_lost_reply_is_asked_again_with_the_same_token(fake, launcher, job, reply):
    fake.fail(RUN, reply, acted_on=True)
    launcher.submit(job)
    first, second = fake.calls(RUN)
    assert first.query == second.query and len(fake.instances) == 1


@pytest.mark.parametrize("then", [None, error("InsufficientInstanceCapacity", 500)])
def test_no_other_zone_is_tried_after_an_unknown_outcome(fake, launcher, job, then):
    fake.fail(RUN, acted_on=True)
    fake.fail(RUN, then, times=2)
    with pytest.raises(Unreachable):
        launcher.submit(job)
    assert len({call.query["NetworkInterface.1.SubnetId"] for call in fake.calls(RUN)}) == 1
    assert launcher.observe(job).id == fake.instances[0].id
    assert launcher.terminate(job) and not (fake.live or fake.groups)


@pytest.mark.parametrize("action", ["CreateSecurityGroup", "AuthorizeSecurityGroupIngress"])
def test_a_lost_reply_about_the_group_costs_no_attempt(fake, launcher, job, action):
    fake.fail(f"POST /{action}", acted_on=True)
    launcher.submit(job)
    assert (len(fake.instances), len(fake.groups)) == (1, 1)


def test_a_group_that_is_not_visible_yet_is_waited_for(fake, launcher, job):
    fake.sold_out = {"us-east-1"}
    for action in ("AuthorizeSecurityGroupIngress", "RunInstances", "DeleteSecurityGroup"):
        fake.fail(f"POST /{action}", error("InvalidGroup.NotFound"), times=2)
    fake.fail(RUN, error("InvalidSecurityGroupID.NotFound"))
    with pytest.raises(NoCapacity):
        launcher.submit(job)
    assert not fake.groups


@pytest.mark.parametrize(
    ("fault", "raised", "words"),
    [
        ({"sold_out": {"us-east-1"}}, NoCapacity, "no p5.4xlarge in any zone of us-east-1"),
        ({"vcpu_quota": 0}, Refused, "On-Demand P instances.* L-417A185B in us-east-1"),
        (error("UnauthorizedOperation", 403), Refused, "UnauthorizedOperation"),
        (error("RequestLimitExceeded", 503), NoCapacity, "RequestLimitExceeded"),
    ],
)
def test_a_refusal_leaves_nothing(fake, launcher, job, monkeypatch, fault, raised, words):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.05)
    if isinstance(fault, dict):
        vars(fake).update(fault)
    else:
        fake.fail(RUN, fault, times=FOR_EVER)
    with pytest.raises(raised, match=words):
        launcher.submit(job)
    assert fake.calls("POST /CreateSecurityGroup") and not (fake.instances or fake.groups)


def test_a_refusal_that_leaves_its_group_is_not_one(fake, launcher, job):
    fake.vcpu_quota = 0
    fake.fail("POST /DeleteSecurityGroup", error("DependencyViolation"))
    with pytest.raises(Unreachable, match="may be left"):
        launcher.submit(job)
    assert launcher.terminate(job) and not fake.groups


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"disk_gb": 60}, "disk_gb of 75"),
        ({"boot_image": "ami-00"}, "boot_image"),
        ({"subnets": ["subnet-00"]}, "`subnets`"),
    ],
)
def test_settings_that_cannot_work_create_nothing(fake, site, fields, words):
    platform = changed(**fields)
    with pytest.raises(Refused, match=words):
        site.launcher.submit(site.job(platform=platform))
    assert not fake.groups and site.launcher.check(platform)[0].verdict is Verdict.FAILED


def test_a_young_instance_that_is_not_found_is_not_gone(fake, site, job):
    fake.appear_after = 600
    site.launcher.submit(job)
    site.reopen()
    assert site.launcher.observe(job).phase is Phase.BOOTING
    assert not site.launcher.terminate(job) and fake.live
    fake.instances[0].visible_from = 0
    assert site.launcher.terminate(job) and not (fake.live or fake.groups)


def test_the_group_is_deleted_once_nothing_depends_on_it(fake, launcher, job, instance):
    fake.slow_to_end = True
    assert not any(launcher.terminate(job) for _ in range(3))
    assert len(fake.calls(TERMINATE)) == 1
    assert not launcher.delete(launcher.list_owned()[1])
    fake.end(instance)
    fake.fail("POST /DeleteSecurityGroup", error("DependencyViolation"), times=2)
    assert [launcher.terminate(job) for _ in range(3)] == [False, False, True]
    assert not fake.groups


def test_a_refused_terminate_is_an_error_until_it_works(fake, launcher, job, instance):
    fake.fail(TERMINATE, error("UnauthorizedOperation", 403))
    with pytest.raises(Refused):
        launcher.terminate(job)
    assert fake.live and launcher.terminate(job) and not fake.live


def test_a_stopped_instance_must_still_be_deleted(site, job, instance):
    instance.become("stopped")
    with pytest.raises(BadMachine, match="stopped"):
        site.reach(job, Phase.GONE)


@pytest.mark.parametrize(
    "reply", [error("AuthFailure", 401), Response(404, "<html>"), Response(200, "<a/>"), None]
)
def test_a_failure_to_ask_is_never_gone(fake, site, job, instance, reply):
    fake.fail(LIST, reply, times=FOR_EVER)
    site.reopen()
    with pytest.raises((Refused, Unreachable)):
        site.launcher.observe(job)


def test_every_enabled_region_is_swept_or_the_sweep_fails(fake, site, monkeypatch):
    elsewhere = changed(locations=["us-west-2"])
    site.launcher.submit(site.job(platform=elsewhere, location="us-west-2"))
    site.reopen()
    found = [(each.kind, each.location) for each in site.launcher.list_owned()]
    assert found == [("instance", "us-west-2"), ("security group", "us-west-2")]
    fake.barred = {"eu-north-1"}
    with pytest.raises(Refused, match=r"eu-north-1.*STUDY_AWS_REGIONS"):
        site.launcher.list_owned()
    monkeypatch.setenv("STUDY_AWS_REGIONS", "us-east-2, us-west-2")
    assert len(site.launcher.list_owned()) == 2
    with pytest.raises(Refused, match="would not look there"):
        site.launcher.submit(site.job())


def test_a_barred_region_does_not_hold_up_machines_in_another(fake, site, job):
    fake.barred = {"us-east-2"}
    with pytest.raises(Refused):
        site.launcher.submit(site.job(location="us-east-2"))
    site.launcher.submit(job)
    assert site.launcher.observe(job).phase is Phase.BOOTING
    assert site.launcher.terminate(job)


def test_only_what_this_tool_made_is_listed_on_any_page(fake, site, monkeypatch):
    monkeypatch.setenv("STUDY_AWS_REGIONS", "us-east-1")
    fake.page_size, jobs = 1, [site.job(), site.job(name="not-ours"), site.job()]
    site.launcher.submit(jobs[0])
    with pytest.raises(Unreachable):
        site.launcher.submit(jobs[1])
    site.launcher.submit(jobs[2])
    assert len(fake.live) == 3
    assert [each.name for each in site.launcher.list_owned()] == 2 * [jobs[0].name, jobs[2].name]


def test_prices_include_the_disk_and_fall_back_on_the_list(fake, site, launcher):
    assert launcher.price(P5, "us-east-1").usd_per_hour == pytest.approx(7 + EXTRAS)
    spot = launcher.price(changed(provisioning="spot"), "us-east-1")
    assert spot.usd_per_hour == pytest.approx(3 + EXTRAS)

    fake.fail("POST /GetProducts", Response(400, {"__type": "AccessDenied"}), times=FOR_EVER)
    listed = changed(list_price=ListPrice(usd_per_hour=6, date=date(2026, 1, 1)))
    site.reopen()
    assert "Pricing API" in site.launcher.price(listed, "us-east-1").source
    price = site.launcher.price(listed, "us-east-2")
    assert (price.usd_per_hour, price.date) == (pytest.approx(6 + EXTRAS), "2026-01-01")


def test_checks_tell_failed_from_not_checkable(fake, launcher):
    def verdicts():
        return {each.subject: each.verdict for each in launcher.check(P5)}

    assert verdicts()["quota in us-east-2"] is verdicts()["launch in us-east-1"] is Verdict.OK
    fake.vcpu_quota = 8
    assert verdicts()["quota in us-east-2"] is Verdict.FAILED
    fake.fail("POST /GetServiceQuota", Response(400, {"__type": "AccessDenied"}), times=FOR_EVER)
    assert verdicts()["quota in us-east-2"] is verdicts()["stock"] is Verdict.NOT_CHECKABLE
    assert not (fake.instances or fake.groups)


def test_wrong_credentials_are_told_from_none(site, monkeypatch):
    assert site.launcher.account() == f"account {ACCOUNT}"
    for variable, value in (("AWS_ACCESS_KEY_ID", "AKIAWRONG"), ("AWS_PROFILE", "missing")):
        monkeypatch.setenv(variable, value)
        site.reopen()
        with pytest.raises(Refused) as raised:
            site.launcher.account()
        assert raised.type is not NoCredentials


def test_no_log_holds_the_user_data(fake, launcher, job, caplog):
    caplog.set_level(logging.DEBUG)
    launcher.submit(job)
    ours = [each.getMessage() for each in caplog.records if not each.name.startswith("moto")]
    assert ours and not [line for line in ours if "UserData" in line or "PRIVATE" in line]


def test_fifty_instances_share_listings_and_one_survey(fake, site, monkeypatch):
    monkeypatch.setattr("launchers.machine.Provider.list_seconds", 3)
    launcher, jobs = site.launcher, [site.job(deadline=time.time() + 600) for _ in range(50)]
    fake.fail(RUN, error("RequestLimitExceeded", 503), times=20)
    with ThreadPoolExecutor(50) as pool:
        list(pool.map(launcher.submit, jobs))
        assert {status.phase for status in pool.map(launcher.observe, jobs)} == {Phase.BOOTING}
        assert len(fake.calls(LIST)) <= 6 and len(fake.calls("POST /DescribeSubnets")) == 1
        assert all(pool.map(lambda job: wait_for(lambda: launcher.terminate(job)), jobs))
    assert (len(fake.instances), fake.live, fake.groups) == (50, [], [])
    assert len(fake.calls(TERMINATE)) == 50

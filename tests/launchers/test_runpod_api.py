"""Runpod's API on the wire: orders, errors, listings and the evidence that a pod is gone."""

import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date

import pytest

from launchers.contract import Phase, Verdict
from launchers.errors import BadMachine, NoCapacity, NoCredentials, Refused, Unreachable
from launchers.platforms import ListPrice
from launchers.runpod import api
from launchers.runpod.rate_limit import RateLimit
from tests.fakes import runpod_spec
from tests.fakes.runpod import API_KEY, problem, throttled
from tests.fakes.server import FOR_EVER, Response
from tests.waiting import wait_for

CREATE, LIST, DELETE = "POST /v2/pods", "GET /v2/pods", "DELETE .*"
HTML_ERROR = Response(502, "<html>Bad gateway</html>")


@pytest.fixture
def fake(runpod_api):
    return runpod_api


@pytest.fixture
def site(runpod_api_site):
    return runpod_api_site


@pytest.fixture
def pod(fake, launcher, job):
    launcher.submit(job)
    assert launcher.observe(job).phase is Phase.BOOTING
    time.sleep(0.25)  # until that listing is stale
    return fake.pods[0]


def test_the_order_names_one_secure_data_centre_and_a_cuda_floor(pod, job):
    assert pod.order["cloud"] == "SECURE"
    assert pod.order["dataCenterIds"] == ["EU-NL-1"]
    assert pod.order["gpu"] == {"id": job.platform.gpu, "count": 1, "minCudaVersion": "12.6"}
    assert float(pod.order["env"]["STUDY_DEADLINE"]) == job.deadline
    assert API_KEY not in str(pod.order)
    assert {file.stat().st_mode & 0o777 for file in job.home.iterdir()} == {0o600}


def test_the_spec_check_can_fail(data, pod):
    assert not runpod_spec.request_faults("POST", "/v2/pods", {}, pod.order)
    assert runpod_spec.request_faults("POST", "/v2/pods", {}, pod.order | {"stopAfter": 1})
    assert runpod_spec.reply_faults("GET", f"/v2/pods/{pod.id}", 200, {"id": pod.id})


@pytest.mark.parametrize(
    ("reply", "error", "words"),
    [
        (problem(400, "gpu and cpu are exclusive"), Refused, "exclusive"),
        (problem(400, "This machine does not have the resources to deploy"), NoCapacity, "EU-NL-1"),
        (problem(400, "There are no instances currently available"), NoCapacity, "EU-NL-1"),
        (problem(401, "missing bearer token"), Refused, "RUNPOD_API_KEY"),
        (problem(402, "Your account balance is too low"), Refused, "Add credit"),
        (problem(403, "access denied"), NoCapacity, "access denied"),
        (problem(422, "invalid", ["image not found"]), Refused, "image not found"),
        (throttled(3600), NoCapacity, "rate limit"),
        (problem(500), Unreachable, "500"),
        (HTML_ERROR, Unreachable, "502"),
        (Response(201, {"id": 7}), Unreachable, "unexpected shape"),
        (None, Unreachable, "no answer"),
    ],
)
def test_a_failed_create_is_named_and_never_repeated(fake, launcher, job, reply, error, words):
    fake.fail(CREATE, reply)
    with pytest.raises(error, match=words):
        launcher.submit(job)
    assert len(fake.calls(CREATE)) == 1


def test_no_capacity_is_told_from_a_key_that_may_not_create(fake, site):
    fake.sold_out = {"EU-NL-1"}
    with pytest.raises(NoCapacity, match="EU-NL-1"):
        site.launcher.submit(site.job())
    fake.fail(CREATE, problem(403, "access denied"))
    with pytest.raises(Refused, match="write access"):
        site.launcher.submit(site.job(location="EU-RO-1"))


def test_a_throttled_create_is_repeated(fake, launcher, job):
    fake.fail(CREATE, throttled(), times=2)
    launcher.submit(job)
    assert len(fake.pods) == 1


@pytest.mark.parametrize("reply", [None, problem(500)])
def test_a_pod_whose_reply_was_lost_is_found_even_if_late(fake, site, job, reply):
    fake.appear_after = 0.3
    fake.fail(CREATE, reply, acted_on=True)
    with pytest.raises(Unreachable):
        site.launcher.submit(job)
    assert site.reach(job, Phase.BOOTING).id == fake.pods[0].id
    assert site.launcher.terminate(job)
    assert not fake.live


def test_a_new_pod_that_is_not_visible_yet_is_not_gone(fake, site, job):
    fake.appear_after = 60
    site.launcher.submit(job)
    site.reopen()
    assert site.launcher.observe(job).phase is Phase.BOOTING
    assert not site.launcher.terminate(job)
    fake.pods[0].visible_from = 0
    assert site.launcher.terminate(job)
    assert not fake.live


def test_a_pod_that_slips_between_pages_is_not_gone(fake, site, job, pod):
    fake.skipped_in_next_list = {pod.id}
    assert site.launcher.observe(job).phase is Phase.BOOTING
    for ask in ("observe", "list", "terminate"):
        (job.home / "machine.json").unlink(missing_ok=True)  # so that only its name is known
        site.reopen()
        fake.skipped_in_next_list = {pod.id}
        if ask == "observe":
            assert site.launcher.observe(job).phase is Phase.BOOTING
        elif ask == "list":
            assert len(site.launcher.list_owned()) == 1
        else:
            assert site.launcher.terminate(job)
    assert pod.deleted


def test_a_pod_removed_while_it_starts_ends_the_wait(launcher, job, pod):
    pod.delete()
    assert launcher.observe(job).phase is Phase.GONE
    assert launcher.terminate(job)


def test_a_stopped_pod_must_still_be_deleted(launcher, job, pod):
    pod.stop()
    with pytest.raises(BadMachine, match="EXITED"):
        launcher.observe(job)
    assert launcher.terminate(job)
    assert pod.deleted


@pytest.mark.parametrize("reply", [problem(403), problem(500), Response(404, "<html>"), None])
def test_a_failure_to_ask_is_never_gone(fake, launcher, job, pod, reply):
    fake.fail(".*", reply, times=FOR_EVER)
    for call in (launcher.observe, launcher.terminate, lambda _: launcher.list_owned()):
        with pytest.raises((Refused, Unreachable)):
            call(job)


@pytest.mark.parametrize(("status", "error"), [(403, Refused), (500, Unreachable)])
def test_a_refused_delete_is_an_error_until_it_works(fake, launcher, job, pod, status, error):
    fake.fail(DELETE, problem(status), times=FOR_EVER)
    with pytest.raises(error):
        launcher.terminate(job)
    fake.faults.clear()
    assert launcher.terminate(job)


def test_a_delete_is_believed_only_when_the_pod_has_gone(fake, launcher, job, pod):
    fake.ignores_deletes = True
    assert not launcher.terminate(job)
    fake.ignores_deletes = False
    fake.fail(DELETE, acted_on=True)
    assert launcher.terminate(job)


def test_namesakes_are_all_deleted_on_any_page_and_others_spared(fake, launcher, job, pod):
    ours = pod.order["env"]
    spared = [
        fake.add_pod("notebook", ours),
        fake.add_pod(job.name),
        fake.add_pod(job.name, ours | {"STUDY_OWNER": "someone-else"}),
    ]
    fake.add_pod(job.name, ours)
    assert sorted(each.owner for each in launcher.list_owned()) == [
        job.owner,
        job.owner,
        "someone-else",
    ]
    assert launcher.terminate(job)
    assert fake.live == spared


def test_a_listing_that_breaks_off_is_an_error(fake, launcher):
    page = {"pods": [], "pagination": {"nextCursor": "1", "hasNextPage": True}}
    fake.fail(LIST, Response(200, page), times=FOR_EVER)
    with pytest.raises(Unreachable, match="last page"):
        launcher.list_owned()


def test_a_pod_in_the_wrong_place_is_refused_and_deleted(fake, launcher, job):
    fake.misplace_in = "AP-IN-1"
    launcher.submit(job)
    with pytest.raises(BadMachine, match="AP-IN-1"):
        launcher.observe(job)
    assert launcher.terminate(job)


def test_diagnosis_reads_the_endless_log_without_secrets(launcher, job, pod):
    pod.system_log.append(f"\x1b[2Jenv {pod.order['env']['STUDY_HOST_KEY']} {pod.key}")
    text = launcher.diagnose(job)
    assert "layer does not exist" in text
    assert text.endswith("system:  [2Jenv [secret] [secret]")


def test_errors_hold_no_secret(fake, launcher, job, pod):
    host_key = pod.order["env"]["STUDY_HOST_KEY"]
    replies = [problem(422, API_KEY, [str(pod.order["env"])]), Response(201, {"env": host_key})]
    for reply in replies:
        fake.fail(CREATE, reply)
        with pytest.raises((Refused, Unreachable)) as caught:
            launcher.submit(job)
        text = "".join(traceback.format_exception(caught.value))
        assert API_KEY not in text
        assert host_key[-20:] not in text
    kept = f"{launcher.list_owned()} {launcher.account()} {(job.home / 'machine.json').read_text()}"
    assert API_KEY not in kept
    assert host_key not in kept


def test_prices_include_the_disk(fake, site, launcher, job, pod):
    assert launcher.observe(job).usd_per_hour == pytest.approx(4.0174, abs=1e-4)
    pair = job.platform.model_copy(update={"gpus": 2})
    assert launcher.price(pair, "EU-NL-1").usd_per_hour == pytest.approx(8.0074, abs=1e-4)

    fake.fail("GET /v2/catalog/.*", problem(403), times=FOR_EVER)
    site.reopen()
    assert site.launcher.price(job.platform, "EU-NL-1") is None
    listed = {"list_price": ListPrice(usd_per_hour=3, date=date(2026, 10, 9))}
    price = site.launcher.price(job.platform.model_copy(update=listed), "EU-NL-1")
    assert (round(price.usd_per_hour, 4), price.date) == (3.0274, "2026-10-09")


def test_no_billing_records_is_unknown_rather_than_free(fake, launcher, pod):
    pod.deleted = pod.created + 1800
    assert launcher.billed(pod.id, pod.created, pod.deleted) == pytest.approx(3.99 / 2)
    fake.has_billed = False
    assert launcher.billed(pod.id, pod.created, pod.deleted) is None


def test_stock_is_checked_in_the_allowed_data_centres(fake, launcher, job):
    def verdict(**changes):
        return launcher.check(job.platform.model_copy(update=changes))[0].verdict

    fake.sold_out = {"EU-NL-1"}
    assert verdict() is Verdict.OK
    assert verdict(locations=["EU-NL-1"]) is Verdict.FAILED
    assert verdict(gpu="H100/../../pods?x") is Verdict.FAILED
    fake.fail(".*", problem(500), times=FOR_EVER)
    assert verdict() is Verdict.NOT_CHECKABLE


@pytest.mark.parametrize("text", [f'[default]\napi_key = "{API_KEY}"', f"apikey = '{API_KEY}'"])
def test_the_key_file_is_honoured(site, home, monkeypatch, text):
    account = site.launcher.account()
    monkeypatch.delenv("RUNPOD_API_KEY")
    site.reopen()
    with pytest.raises(NoCredentials):
        site.launcher.account()
    (home / ".runpod").mkdir()
    (home / ".runpod/config.toml").write_text(text)
    assert site.launcher.account() == account


@pytest.mark.parametrize("key", ["wrong", "two\nlines", "“quoted”"])
def test_a_bad_key_is_refused_without_being_shown(site, monkeypatch, key):
    monkeypatch.setenv("RUNPOD_API_KEY", key)
    with pytest.raises(Refused) as caught:
        site.launcher.account()
    assert not isinstance(caught.value, NoCredentials)
    assert key not in str(caught.value)


def test_part_of_the_rate_limit_is_kept_for_deletes():
    limit, soon = RateLimit(), time.monotonic() + 5
    assert limit.take(soon, urgent=False)
    limit.report({"RateLimit": '"minute";r=22;t=50', "RateLimit-Policy": '"minute";q=60;w=60'})
    assert sum(limit.take(soon, urgent=False) for _ in range(60)) == 2
    assert sum(limit.take(soon, urgent=True) for _ in range(60)) == 20


def test_fifty_deletes_leave_room_to_confirm_them():
    limit, soon = RateLimit(), time.monotonic() + 5
    for left in range(59, 9, -1):
        assert limit.take(soon, urgent=True)
        limit.report({"RateLimit": f'"minute";r={left};t=50', "RateLimit-Policy": '"minute";q=60'})
    assert sum(limit.take(soon, urgent=False) for _ in range(60)) == 5


def test_fifty_pods_share_listings_and_keep_within_the_rate_limit(fake, site, monkeypatch):
    monkeypatch.setattr(api, "BACKOFF_SECONDS", 0.1)
    monkeypatch.setattr(runpod_spec, "load", lambda: None)  # too slow for thousands of pods
    fake.page_size, fake.rate_limit = 50, (60, 1)
    launcher, jobs = site.launcher, [site.job() for _ in range(50)]
    launcher.account()

    def live(job):
        launcher.submit(job)
        return [launcher.observe(job).phase for _ in range(10)]

    def end(job):
        with suppress(Unreachable):
            return launcher.terminate(job)

    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(live, jobs)) == [[Phase.BOOTING] * 10] * 50
        assert len(fake.calls("GET .*")) < 50
        assert all(pool.map(lambda job: wait_for(lambda: end(job)), jobs))
    assert (len(fake.pods), len(fake.live)) == (50, 0)
    assert sum(request.status != 429 for request in fake.calls(DELETE)) == 50
    assert sum(request.status == 429 for request in fake.requests) < 10

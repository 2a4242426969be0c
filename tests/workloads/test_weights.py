import time
from dataclasses import replace
from urllib.request import urlopen

import pytest
from huggingface_hub import constants

from tests.workloads.hub import serve_hub
from workloads.errors import JobError, MachineError
from workloads.job import ASSETS_FOLDER, Weights
from workloads.supplies import Supplies
from workloads.weights import fetch, url


@pytest.fixture
def hub(home, monkeypatch):
    """The client read its environment on import, so here its settings are changed in place."""
    with serve_hub() as hub:
        template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setattr(time, "sleep", lambda _: None)
        yield hub


def supply(folder, weights, asset):
    (folder / ASSETS_FOLDER).mkdir()
    (folder / ASSETS_FOLDER / weights.sha256).write_bytes(asset)
    return Supplies(folder).weights(weights).result()


def test_a_file_is_downloaded_once_and_then_needs_no_hub(hub):
    weights = hub.publish("model.pt", b"weights")
    assert fetch(weights).read_bytes() == b"weights"
    hub.status = 503
    assert fetch(weights).read_bytes() == b"weights"
    assert hub.downloads == ["model.pt"]


def test_the_url_leads_to_the_same_file(hub):
    with urlopen(url(hub.publish("folder/model.pt", b"weights"))) as response:
        assert response.read() == b"weights"


def test_a_damaged_copy_in_the_cache_is_replaced(hub):
    weights = hub.publish("model.pt", b"weights")
    fetch(weights).write_bytes(b"wEights")
    assert fetch(weights).read_bytes() == b"weights"


def test_a_file_with_another_hash_is_refused_each_time(hub):
    weights = replace(hub.publish("model.pt", b"weights"), sha256="0" * 64)
    for _ in range(2):
        with pytest.raises(JobError, match="does not have the SHA-256"):
            fetch(weights)


@pytest.mark.parametrize(
    ("status", "kind"),
    [(401, JobError), (403, JobError), (404, JobError), (429, MachineError), (503, MachineError)],
)
def test_only_passing_trouble_is_worth_a_retry(hub, status, kind):
    hub.status = status
    with pytest.raises(kind, match=r"model\.pt of lab/model"):
        fetch(hub.publish("model.pt", b"weights"))


def test_an_asset_comes_before_the_hub(hub, tmp_path):
    path = supply(tmp_path, hub.publish("model.pt", b"weights"), b"weights")
    assert (path.parent.name, hub.downloads) == (ASSETS_FOLDER, [])


def test_the_hub_replaces_an_asset_that_was_cut_short(hub, tmp_path):
    assert supply(tmp_path, hub.publish("model.pt", b"weights"), b"wei").read_bytes() == b"weights"


def test_a_damaged_or_missing_asset_with_no_other_source_is_refused(tmp_path):
    with pytest.raises(JobError, match="were not opened"):
        supply(tmp_path, Weights(sha256="0" * 64), b"weights")
    with pytest.raises(JobError, match="No file with the SHA-256"):
        Supplies(tmp_path).weights(Weights(sha256="1" * 64)).result()

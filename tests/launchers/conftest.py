from contextlib import closing

import pytest

from launchers import inventory
from launchers.platforms import LocalPlatform
from launchers.runpod import api, provider
from launchers.runpod.platform import RunpodPlatform
from tests.fakes.runpod import runpod, runpod_api  # noqa: F401
from tests.launchers.site import IMAGE, Site

H100 = RunpodPlatform(
    provider="runpod",
    gpu="NVIDIA H100 80GB HBM3",
    gpu_memory_gib=80,
    locations=["EU-NL-1", "EU-RO-1"],
    image=IMAGE,
    disk_gb=200,
)


@pytest.fixture
def hurried(monkeypatch):
    """Shortens the pauses that spare a real API."""
    monkeypatch.setattr(inventory, "GAP_SECONDS", 0.01)
    monkeypatch.setattr(api, "BACKOFF_SECONDS", 0.005)
    monkeypatch.setattr(provider, "PAGE_SECONDS", 0.1)
    monkeypatch.setattr(provider, "LOG_SECONDS", 0.2)


@pytest.fixture
def local_site(tmp_path):
    with closing(Site("local", LocalPlatform(provider="local"), tmp_path, 1)) as site:
        yield site


@pytest.fixture
def api_site(runpod_api, hurried, tmp_path):  # noqa: F811
    """Runpod with pods that never start."""
    return Site("runpod", H100, tmp_path)


@pytest.fixture
def runpod_site(runpod, api_site):  # noqa: F811
    return api_site

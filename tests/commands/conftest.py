import pytest

from tests.commands.shell import Shell
from tests.fakes.runpod import runpod, runpod_api  # noqa: F401


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    """An empty folder to type `study` commands in."""
    monkeypatch.chdir(tmp_path)
    shell = Shell(capsys)
    yield shell
    shell.close()


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr("launchers.inventory.GAP_SECONDS", 0.01)
    monkeypatch.setattr("launchers.runpod.api.BACKOFF_SECONDS", 0.005)
    monkeypatch.setattr("launchers.runpod.provider.LOG_SECONDS", 0.2)
    monkeypatch.setattr("orchestrator.lifecycle.teardown.DELETE_POLL_SECONDS", 0.2)
    monkeypatch.setattr("orchestrator.lifecycle.teardown.REFUSING_SECONDS", 0.5)

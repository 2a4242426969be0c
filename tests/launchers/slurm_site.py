"""Slurm as a site under test. Import all three fixtures."""

import sys
from contextlib import closing

import pytest

from launchers.slurm.platform import SlurmPlatform
from tests.fakes.slurm import slurm, slurm_daemons
from tests.launchers.site import Site

__all__ = ["slurm", "slurm_daemons", "slurm_site"]


@pytest.fixture
def slurm_site(slurm, tmp_path):
    folder = tmp_path / "a lab's $(share)"
    platform = SlurmPlatform(provider="slurm", folder=folder, python=sys.executable, gpus=0)
    with closing(Site("slurm", platform, tmp_path, 4)) as site:
        yield site

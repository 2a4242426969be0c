import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The folder of public BRCA1 inputs, published scores and parity models."""
    folder = os.environ.get("STUDY_DATA")
    if not folder:
        pytest.skip("STUDY_DATA does not name the folder of public data")
    return Path(folder).resolve()

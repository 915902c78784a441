import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder with sets/, traces/ and grading/, none of which is committed."""
    folder = os.environ.get("GRPO_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set GRPO_TEST_DATA to a folder of public data (docs/development.md)")
    return Path(folder).resolve()

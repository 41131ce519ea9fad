from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def nothing_left_in_shared_memory():
    def ours():
        return {*Path("/dev/shm").glob("aioinfer*"), *Path("/dev/shm").glob("psm_*")}

    before = ours()
    yield
    assert ours() <= before

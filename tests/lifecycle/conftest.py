from pathlib import Path

import pytest

from tests.servers import wait_for


@pytest.fixture(autouse=True)
def nothing_left_in_shared_memory():
    def ours():
        return {*Path("/dev/shm").glob("aioinfer*"), *Path("/dev/shm").glob("psm_*")}

    before = ours()
    yield
    # Another test's server may have made a name that it has yet to unlink.
    wait_for(lambda: ours() <= before, 10, "/dev/shm to be as it was")

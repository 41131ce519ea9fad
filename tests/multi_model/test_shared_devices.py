import pytest

from aioinfer.actors.shared.devices import SharedDevices
from aioinfer.config.server import Config
from aioinfer.errors import UnavailableError


async def test_a_restart_that_meets_the_shutdown_starts_no_rank_for_it_to_wait_for():
    devices = SharedDevices(Config(), on_fault=pytest.fail)
    await devices.close()
    with pytest.raises(UnavailableError, match="shutting down"):
        devices.admit(0, [], on_report=pytest.fail, on_exit=pytest.fail)

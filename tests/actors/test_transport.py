import os

import pytest

from aioinfer.actors.transport import NcclLog, next_fallback, quote_warnings, rank_environment

BIND = "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 401"


def ladder(symptoms, **environment):
    tried = []
    while fallback := next_fallback(environment, symptoms):
        tried.append(str(fallback))
        environment[fallback.variable] = fallback.value
    return tried


@pytest.mark.parametrize(
    ("line", "is_nvls"),
    [
        (f"transport/nvls.cc:284 NCCL WARN {BIND}", True),
        ("transport/nvls.cc:254 NCCL WARN Cuda failure 1 'invalid argument'", True),
        ("transport/nvls.cc:254 (nvlsGroupCreate) NCCL WARN Cuda failure 802", True),
        ("transport/p2p.cc:287 NCCL WARN Cuda failure 217 'peer access is not supported'", False),
    ],
)
def test_nvls_is_turned_off_first_if_nccl_speaks_of_it_among_other_warnings(line, is_nvls):
    log = NcclLog()
    noise = [f"misc/socket.cc:{n} NCCL WARN Connection {n} closed" for n in range(9)]
    os.write(log.fd, "".join(f"\nnode:7:7 [1] {each}\n" for each in [*noise, line]).encode())
    symptoms = quote_warnings({1: log})
    os.close(log.fd)
    assert symptoms.count("NCCL on rank 1 said") == 4
    others = ["NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1"]
    assert ladder(symptoms) == ["NCCL_NVLS_ENABLE=0"] * is_nvls + others
    assert ladder(symptoms, NCCL_NVLS_ENABLE="1") == others


def test_nccls_health_service_is_off_unless_the_user_wants_it():
    log = NcclLog()
    os.close(log.fd)
    assert rank_environment({}, log)["NCCL_RAS_ENABLE"] == "0"
    assert "NCCL_RAS_ENABLE" not in rank_environment({"NCCL_RAS_ENABLE": "1"}, log)

"""NCCL's failures at start, acted out over gloo."""

import re

import psutil

from tests.lifecycle.faults import inject
from tests.servers import Server, is_gone

NO_SHARED_MEMORY = """
    pose_as_nccl()
    import torch.distributed as dist
    @before(dist, "send")
    def _(*_):
        if RANK == 2 and os.environ.get("NCCL_SHM_DISABLE") != "1":
            nccl_warns("Error: failed to extend /dev/shm/nccl-x to 9637892 bytes")
            raise RuntimeError("NCCL error: unhandled system error")
"""


def test_a_small_dev_shm_is_explained_and_worked_around(tiny, tmp_path):
    env = inject(tmp_path, NO_SHARED_MEMORY) | {"NCCL_P2P_LEVEL": "NVL"}
    with Server(tiny.folder, "-pp", 4, env=env) as server:
        assert len(server.ready().tokens("a", max_tokens=3)[0]) == 3
        assert re.search(
            r"Rank 2 .* while probing collectives: .*unhandled system error.* NCCL on rank 2 said: "
            r'"Error: failed to extend /dev/shm/nccl-x.* --shm-size',
            server.log,
        )
        assert re.findall(r"Starting over with (\w+)", server.log) == ["NCCL_SHM_DISABLE"]
        assert "Traceback" not in server.log


def test_trouble_with_nvls_is_retried_without_it_and_keeps_peer_to_peer(tiny, tmp_path):
    no_fabric_manager = """
        pose_as_nccl()
        import torch.distributed as dist
        @before(dist, "all_reduce")
        def _(*_):
            assert os.environ["NCCL_RAS_ENABLE"] == os.environ["NCCL_GRAPH_REGISTER"] == "0"
            if RANK == 1 and os.environ.get("NCCL_NVLS_ENABLE") != "0":
                nccl_warns("Cuda failure 1 'invalid argument'", "transport/nvls.cc:254")
                raise RuntimeError("NCCL error: unhandled cuda error")
    """
    with Server(tiny.folder, "-tp", 2, env=inject(tmp_path, no_fabric_manager)) as server:
        assert len(server.ready().tokens("a", max_tokens=3)[0]) == 3
        assert re.findall(r"Starting over with (\S+),", server.log) == ["NCCL_NVLS_ENABLE=0"]
        assert "nvidia-fabricmanager" in server.log


def test_the_users_settings_stand_and_the_exit_code_is_not_0(tiny, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_P2P_DISABLE=0\n")
    env = inject(tmp_path, NO_SHARED_MEMORY.replace("RANK == 2", "RANK == 0"))
    env |= {"NCCL_SHM_DISABLE": "0", "NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}
    with Server(tiny.folder, "-pp", 2, env=env) as server:
        assert server.wait() == 70
        assert "--shm-size" in server.log and "Starting over" not in server.log


def test_a_hang_is_retried_without_peer_to_peer_in_the_same_process(tiny, tmp_path):
    hangs = """
        pose_as_nccl()
        import torch.distributed as dist
        before(dist, "all_reduce")(lambda *_: "NCCL_P2P_DISABLE" in os.environ or hang())
    """
    flags = [
        "\u2013tp",
        2,
        "\u2014startup\u2013timeout",
        10,
    ]  # a worker is silent while `hangs` imports
    with Server(tiny.folder, *flags, env=inject(tmp_path, hangs)) as server:
        first = server.worker(1)
        assert len(server.ready().tokens("a", max_tokens=3)[0]) == 3
        assert re.search(r"ranks 0, 1 are waiting .* while probing collectives.*IOMMU", server.log)
        assert "NCCL_P2P_DISABLE=1, without peer-to-peer" in server.log
        assert re.findall(r"Listening on (\S+)", server.log) == [server.url] * 2
        assert is_gone(first) and len(server.descendants()) == 1
        connections = psutil.Process(server.pid).net_connections()
        assert sum(each.status == "LISTEN" for each in connections) == 2  # ours and one gloo's


def test_wrong_values_try_each_fallback_once(tiny, tmp_path):
    corrupts = """
        pose_as_nccl()
        import torch.distributed as dist
        before(dist, "send")(lambda tensor, *_: tensor.zero_())
    """
    with Server(tiny.folder, "-pp", 2, env=inject(tmp_path, corrupts)) as server:
        assert server.wait(120) == 70
        assert server.log.count("delivered wrong values") == 3
        tried = re.findall(r"Starting over with (\w+)", server.log)
        assert tried == ["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"]

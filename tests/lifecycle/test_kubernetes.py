"""The shipped manifest, against the API's schema and against a real server."""

import copy

import kubernetes_validate
import pytest
import yaml

from aioinfer.cli.flags import parse
from tests.servers import ROOT, Server, wait_for

DEPLOYMENT, SERVICE = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
PROBES = [CONTAINER[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]


def test_the_manifest_is_valid():
    version = kubernetes_validate.utils.latest_version()
    for resource in DEPLOYMENT, SERVICE:
        kubernetes_validate.validate(resource, version, strict=True)
    misspelt = copy.deepcopy(DEPLOYMENT)
    misspelt["spec"]["template"]["spec"]["containers"][0]["livenessProbe"]["period"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_the_manifest_agrees_with_the_server():
    environment = {each["name"]: each.get("value", "key") for each in CONTAINER["env"]}
    invocation = parse([*CONTAINER["command"][1:], *CONTAINER["args"]], environment)
    config, (startup, _, liveness) = invocation.config, PROBES
    assert (config.api_key, invocation.notices, invocation.warnings) == (("key",), [], [])
    assert config.port == CONTAINER["ports"][0]["containerPort"]
    assert str(config.world_size) == CONTAINER["resources"]["limits"]["nvidia.com/gpu"]
    delay = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert POD["terminationGracePeriodSeconds"] > delay + config.shutdown_timeout + 5
    for probe in startup, liveness:
        patience = (probe["failureThreshold"] - 1) * probe["periodSeconds"]
        assert patience > max(config.startup_timeout, config.step_timeout) + 5


@pytest.mark.slow
def test_only_readiness_fails_while_it_loads_stalls_and_drains(tiny):
    def probes_when(status):
        wait_for(lambda: server.call("/health")[1]["status"] == status, 120, status)
        return [server.call(probe["httpGet"]["path"])[0] for probe in PROBES]

    with Server(tiny.folder, "-tp=2", "--api-key=key", "--step-timeout=12", fresh=True) as server:
        worker = server.worker(1)
        worker.suspend()
        assert probes_when("starting") == [200, 503, 200]
        worker.resume()
        assert probes_when("ready") == [200, 200, 200]
        worker.suspend()
        assert probes_when("failing") == [200, 503, 200]
        worker.resume()
        assert probes_when("ready") == [200, 200, 200]
        endless = {"prompt": "a", "ignore_eos": True, "max_tokens": None, "stream": True}
        with server.open("/v1/completions", endless, {"X-Api-Key": "key"}):
            server.process.terminate()
            assert probes_when("draining") == [200, 503, 200]
        assert server.wait() == 0

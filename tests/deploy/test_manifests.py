"""The Kubernetes and Compose files, as their own tools build them."""

import json
import os
import re
import tomllib
from importlib.resources import files

import kubernetes_validate
import pytest
from packaging.requirements import Requirement

from tests.deploy.commands import Stage, pod_of, settings_of
from tests.deploy.fleet import DEPLOY, run
from tests.support.paths import ENGINE_PYTHON, ROOT, tool
from turnbridge.errors import StartupError

PARSE_ENGINE_FLAGS = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
print(json.dumps([vars(parser.parse_args(command[1:])) for command in json.load(sys.stdin)], default=str))
"""


def env_of(manifests, container):
    """As the kubelet would set it for the pod turnbridge-2, once the Secret has an api-key."""
    env = {}
    for source in container.get("envFrom", []):
        env |= manifests["ConfigMap", source["configMapRef"]["name"]]["data"]
    for variable in container["env"]:
        match variable.get("valueFrom"):
            case None:
                env[variable["name"]] = variable["value"]
            case {"fieldRef": {"fieldPath": "metadata.name"}}:
                env[variable["name"]] = "turnbridge-2"
            case {"configMapKeyRef": {"name": name, "key": key}}:
                env[variable["name"]] = manifests["ConfigMap", name]["data"][key]
            case {"secretKeyRef": {"name": name, "key": key} as reference}:
                assert ("Secret", name) in manifests and (key == "api-key" or reference["optional"])
                env |= {variable["name"]: "key"} if key == "api-key" else {}
    return env


def bridge_settings(arguments, env):
    image = Stage("bridge")
    return settings_of(image.entrypoint + (arguments or image.cmd), image.env | env)


def compose(**env):
    file = DEPLOY / "compose/compose.yaml"
    command = [tool("docker-compose"), "--env-file", os.devnull, "--file", file, "config", "--format", "json"]
    return json.loads(run(*command, env=env))["services"]


def test_the_manifests_fit_kubernetes_schemas(manifests):
    folders = (path.name for path in files("kubernetes_validate").joinpath("kubernetes-json-schema").iterdir())
    newest = max(re.match(r"v(\d+\.\d+)", name)[1] for name in folders)
    for manifest in manifests.values():
        if not manifest["apiVersion"].startswith("monitoring.coreos.com/"):
            kubernetes_validate.validate(manifest, newest, strict=True)


def test_every_selector_finds_its_pods_and_their_ports(manifests):
    pods = [pod_of(manifests), pod_of(manifests, "Deployment", "turnbridge-proxy")]
    for (kind, _), manifest in manifests.items():
        spec = manifest.get("spec", {})
        if selector := spec.get("selector") or spec.get("podSelector"):
            (pod,) = [pod for pod in pods if selector.get("matchLabels", selector) == pod["metadata"]["labels"]]
            containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
            ports = {value for container in containers for port in container["ports"] for value in port.values()}
            used = spec.get("ports", []) + spec.get("podMetricsEndpoints", [])
            assert {port.get("targetPort", port["port"]) for port in used} <= ports, kind


def test_the_pods_bridge_has_settings_that_parse_and_fit_the_pod(manifests):
    pod = pod_of(manifests)["spec"]
    ((bridge,), (engine,)) = pod["containers"], pod["initContainers"]
    settings = bridge_settings(bridge["args"], env_of(manifests, bridge))

    assert (settings.replica, settings.api_key, settings.host) == ("turnbridge-2", "key", "0.0.0.0")
    assert settings.wait_for_policy and manifests["Service", "turnbridge-replicas"]["spec"]["publishNotReadyAddresses"]
    assert settings.idle_ttl > settings.turn_timeout
    assert settings.port == bridge["ports"][0]["containerPort"]
    assert settings.engine_url == [f"http://127.0.0.1:{engine['ports'][0]['containerPort']}"]
    assert {"name": "data", "mountPath": str(settings.data_dir)} in bridge["volumeMounts"]
    assert pod["enableServiceLinks"] is False

    assert engine["restartPolicy"] == "Always"  # which makes it stop after the bridge
    for each in (pod, pod_of(manifests, "Deployment", "turnbridge-proxy")["spec"]):
        assert each["terminationGracePeriodSeconds"] > settings.drain_timeout
    patience = re.search(r"timeout server (\d+)m", (DEPLOY / "haproxy/haproxy.cfg").read_text())[1]
    assert 60 * int(patience) > settings.turn_timeout


def test_only_the_trainer_and_the_replicas_are_admitted_to_the_engines_port(manifests):
    rules = manifests["NetworkPolicy", "turnbridge"]["spec"]["ingress"]
    (rule,) = [rule for rule in rules if rule.get("ports") != [{"port": 8400, "protocol": "TCP"}]]
    pods = [{"podSelector": {"matchLabels": {"app.kubernetes.io/name": name}}} for name in ("trainer", "turnbridge")]
    assert rule == {"from": pods}


def test_every_engine_can_read_the_trainers_checkpoints(manifests, tmp_path):
    pod = pod_of(manifests)["spec"]
    (mount,) = [each for each in pod["initContainers"][0]["volumeMounts"] if each["mountPath"] == "/checkpoints"]
    (volume,) = [each for each in pod["volumes"] if each["name"] == mount["name"]]
    claim = manifests["PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]

    for env, source in [({}, "checkpoints"), ({"CHECKPOINTS": str(tmp_path)}, str(tmp_path))]:
        (volume,) = [each for each in compose(**env)["engine"]["volumes"] if each["target"] == "/checkpoints"]
        assert (volume["source"], volume["read_only"]) == (source, True)


def test_the_images_have_the_projects_versions(manifests):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    vllm = Stage("vllm").image.rpartition(":v")[2]
    assert vllm in Requirement(project["optional-dependencies"]["vllm"][0]).specifier
    assert f"\nVLLM_VERSION={vllm}\n" in (ROOT / "scripts/build-engine").read_text()  # the one that the tests run
    pod = pod_of(manifests)["spec"]
    assert {each["image"].partition(":")[2] for each in pod["containers"] + pod["initContainers"]} == {
        project["version"]
    }


def test_composes_bridge_has_settings_that_parse_and_needs_a_key():
    services = compose(TURNBRIDGE_API_KEY="key", ENGINE_API_KEY="inner", MODEL="org/model")
    bridge, engine = services["bridge"], services["engine"]
    settings = bridge_settings(bridge.get("command"), bridge["environment"])
    assert (settings.api_key, settings.model) == ("key", engine["command"][0])
    assert settings.engine_api_key == engine["environment"]["VLLM_API_KEY"] == "inner"
    assert str(settings.data_dir) in [volume["target"] for volume in bridge["volumes"]]

    with pytest.raises(StartupError, match="needs --api-key"):
        bridge_settings(None, compose()["bridge"]["environment"])


def test_compose_mounts_files_that_exist_and_publishes_only_the_bridge():
    for name, service in compose().items():
        assert all((ROOT / each["source"]).is_file() for each in service["volumes"] if each["type"] == "bind")
        assert name == "bridge" or {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}


@pytest.mark.engine
def test_vllm_parses_the_engines_flags(manifests, tmp_path):
    (sidecar,), service = pod_of(manifests)["spec"]["initContainers"], compose()["engine"]
    model = env_of(manifests, sidecar)["MODEL"]
    places = {"$(MODEL)": model, "/etc/vllm/engine.yaml": str(DEPLOY / "kubernetes/engine.yaml")}
    commands = [
        sidecar["command"] + [places.get(argument, argument) for argument in sidecar["args"]],
        service["entrypoint"] + service["command"],
    ]
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}
    output = run(ENGINE_PYTHON, "-c", PARSE_ENGINE_FLAGS, input=json.dumps(commands), env=env, cwd=tmp_path)
    for flags in json.loads(output.splitlines()[-1]):
        assert (flags["model_tag"], flags["port"], flags["logprobs_mode"]) == (model, 8000, "processed_logprobs")
        assert flags["enable_scale_out"] and flags["enable_return_routed_experts"]
        assert "backend='nccl'" in flags["weight_transfer_config"]

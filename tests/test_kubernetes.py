"""The manifests in docs/kubernetes.md fit their schemas, and their commands are Nibble's."""

import argparse
import re

import pytest
import yaml

from nibble.server.cli.flags import parse
from tests.support import ROOT, shared

BLOCKS = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
MANIFESTS = [one for block in BLOCKS for one in yaml.safe_load_all(block) if "kind" in one]
(DEPLOYMENT,) = (one for one in MANIFESTS if one["kind"] == "Deployment")
(GROUP,) = (one for one in MANIFESTS if one["kind"] == "LeaderWorkerSet")
TEMPLATES = GROUP["spec"]["leaderWorkerTemplate"]
PODS = {
    "deployment": DEPLOYMENT["spec"]["template"],
    "leader": TEMPLATES["leaderTemplate"],
    "worker": TEMPLATES["workerTemplate"],
}
# What the LeaderWorkerSet controller gives a group's second pod.
LWS_VARIABLES = {
    "LWS_GROUP_SIZE": str(TEMPLATES["size"]),
    "LWS_WORKER_INDEX": "1",
    "LWS_LEADER_ADDRESS": "localhost",
}


def container(pod):
    (found,) = PODS[pod]["spec"]["containers"]
    return found


def serve_args(pod):
    """The pod's flags, parsed after `$(NAME)` is expanded as Kubernetes expands it."""
    variables = {variable["name"]: "127.0.0.1" for variable in container(pod).get("env", [])}
    variables |= {} if pod == "deployment" else LWS_VARIABLES
    words = [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], w) for w in container(pod)["args"]]
    return parse(argparse.ArgumentParser(), words)


@pytest.mark.parametrize("pod", PODS)
def test_a_pods_flags_are_all_used_and_give_each_gpu_a_rank(pod):
    args = serve_args(pod)
    assert args.warnings == []
    gpus = int(container(pod)["resources"]["limits"]["nvidia.com/gpu"])
    assert len(args.engine.ranks_of(args.engine.node_rank)) == gpus


@pytest.mark.parametrize("pod", ["deployment", "leader"])
def test_probes_and_services_reach_the_server_and_requests_have_time_to_finish(pod):
    server, spec = serve_args(pod).server, container(pod)
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert ports[spec[probe]["httpGet"]["port"]] == server.port
    labels = PODS[pod]["metadata"]["labels"].items()
    services = (one["spec"] for one in MANIFESTS if one["kind"] == "Service")
    (service,) = (one for one in services if one["selector"].items() <= labels)
    assert ports[service["ports"][0]["targetPort"]] == server.port
    pause = spec["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pause + server.shutdown_timeout < PODS[pod]["spec"]["terminationGracePeriodSeconds"]


def test_the_leader_and_its_worker_agree_on_the_engine():
    leader, worker = (vars(serve_args(pod).engine) for pod in ("leader", "worker"))
    assert {name for name in leader if leader[name] != worker[name]} == {"node_rank", "master_addr"}


def test_the_flags_that_production_stack_writes_are_accepted():
    line = (
        "MODEL --host 0.0.0.0 --port 8000 --enable-auto-tool-choice --tool-call-parser hermes "
        "--no-enable-chunked-prefill --no-enable-prefix-caching --max-model-len 16384 "
        "--dtype bfloat16 --tensor-parallel-size 2 --max-num-seqs 32 --gpu_memory_utilization 0.8 "
        "--runner auto --convert auto --revision main"
    )
    engine = parse(argparse.ArgumentParser(), line.split()).engine
    assert (engine.gpu_memory_utilization, engine.enable_prefix_caching) == (0.8, False)


@pytest.mark.slow
def test_the_manifests_and_pod_templates_fit_the_kubernetes_schemas():
    import kubernetes_validate

    def validate(manifest):
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)

    header = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}}
    for manifest in [*MANIFESTS, *(header | {"template": pod} for pod in PODS.values())]:
        if manifest is not GROUP:
            validate(manifest)
    with pytest.raises(kubernetes_validate.ValidationError, match="replica"):
        validate(DEPLOYMENT | {"spec": DEPLOYMENT["spec"] | {"replica": 1}})


def closed(schema):
    """A CRD's schema in which an unknown field is an error, as it is for `kubectl apply`."""
    if "properties" in schema:
        fields = {name: closed(field) for name, field in schema["properties"].items()}
        return schema | {"properties": fields, "additionalProperties": False}
    return schema | {"items": closed(schema["items"])} if "items" in schema else schema


@pytest.mark.slow
def test_the_leader_worker_set_fits_its_custom_resource_definition():
    """No Python package has the definition. It is in config/crd/bases of kubernetes-sigs/lws."""
    path = shared("kubernetes", "leaderworkerset.x-k8s.io_leaderworkersets.yaml")
    import jsonschema

    definition = yaml.load(path.read_bytes(), yaml.CSafeLoader)["spec"]
    versions = {f"{definition['group']}/{v['name']}": v for v in definition["versions"]}
    schema = closed(versions[GROUP["apiVersion"]]["schema"]["openAPIV3Schema"])
    jsonschema.validate(GROUP, schema, jsonschema.Draft4Validator)
    with pytest.raises(jsonschema.ValidationError, match="size"):
        wrong = GROUP | {"spec": GROUP["spec"] | {"size": 2}}
        jsonschema.validate(wrong, schema, jsonschema.Draft4Validator)

"""The manifests against a real API server, scheduler and controllers."""

import base64
import os
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import Cluster, eventually, free_port, why_no_control_plane
from tests.support.runs import tunixctl

pytestmark = pytest.mark.slow
REPOSITORY = Path(__file__).parents[2]
GKE = REPOSITORY / "examples/gke/run.yaml"
CALCULATOR = REPOSITORY / "examples/calculator/run.yaml"
CUSTOM_KINDS = [
    ("jobset.x-k8s.io", "v1alpha2", "JobSet"),
    ("monitoring.googleapis.com", "v1", "PodMonitoring"),
]


def stand_in_definition(group, version, kind):
    """Accepts any object of the kind."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "scope": "Namespaced",
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(need, tmp_path_factory):
    """CRD_FOLDER may hold the upstream definitions of JobSet and PodMonitoring, to check against."""
    need(why_no_control_plane())
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        if folder := os.environ.get("CRD_FOLDER"):
            cluster.kubectl("create", "-f", folder)
        else:
            cluster.apply([stand_in_definition(*kind) for kind in CUSTOM_KINDS])
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s")
        gvisor = {"metadata": {"name": "gvisor"}, "handler": "gvisor"}
        cluster.apply([{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", **gvisor}])
        cluster.add_node("cpu", {"cloud.google.com/gke-nodepool": "cpu"})
        yield cluster


def manifests(run_file, name, *overrides):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    return tunixctl("manifests", run_file, f"deploy.name={name}", *overrides, env=offline).stdout


def pods(cluster, namespace, role):
    found = cluster.get(namespace, "pods", f"tunix-platform/role={role}")
    return [
        p
        for p in found
        if p["status"]["phase"] == "Pending" and "deletionTimestamp" not in p["metadata"]
    ]


def nodes_of(cluster, namespace, role, count):
    def bound():
        nodes = [pod["spec"].get("nodeName") for pod in pods(cluster, namespace, role)]
        return len(nodes) == count and all(nodes) and nodes

    return eventually(bound)


def end_pod(cluster, pod, status, preempted=False):
    """Reports what a kubelet would."""
    terminated = {"exitCode": status, "reason": "Error" if status else "Completed"}
    container = {"name": "main", "image": "x", "imageID": "x", "ready": False, "restartCount": 0}
    report = {
        "phase": "Failed" if status else "Succeeded",
        "containerStatuses": [container | {"state": {"terminated": terminated}}],
        "conditions": [{"type": "DisruptionTarget", "status": "True"}] * preempted,
    }
    cluster.set_status("pod", pod["metadata"]["name"], report, pod["metadata"]["namespace"])


def start_keeper(cluster, namespace):
    """Runs it as its pod would, with only its own account's rights. No broker answers it."""
    (config_map,) = (
        one for one in cluster.get(namespace, "configmaps") if "run.yaml" in one["data"]
    )
    run_file = cluster.folder / f"{namespace}.yaml"
    run_file.write_text(config_map["data"]["run.yaml"])
    overrides = [f"network.token_file={run_file}.token", f"network.broker=127.0.0.1:{free_port()}"]
    settings = {
        "NAMESPACE": namespace,
        "KUBECONFIG": str(cluster.kubeconfig_of(namespace, "keeper")),
    }
    command = [sys.executable, "-m", "tunix_console.deploy.keeper", run_file, *overrides]
    return cluster.start(*command, env=os.environ | settings)


def replicas(cluster, namespace):
    return {
        d["metadata"]["name"]: d["spec"]["replicas"] for d in cluster.get(namespace, "deployments")
    }


@pytest.mark.parametrize(
    "overlay", sorted(path.name for path in (REPOSITORY / "k8s/overlays").iterdir())
)
def test_the_api_server_takes_each_overlay_with_every_component(cluster, overlay, tmp_path):
    k8s = Path(os.path.relpath(REPOSITORY / "k8s", tmp_path))
    kustomization = {
        "namespace": overlay,
        "resources": [str(k8s / "overlays" / overlay)],
        "components": [str(k8s / "components" / name) for name in ("spot", "autoscaling")],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    cluster.apply(cluster.kubectl("kustomize", tmp_path))
    # Pod Security is enforced on pods, which the controllers make.
    for role in ("broker", "rollout", "environment", "sampler", "keeper"):
        eventually(lambda role=role: pods(cluster, overlay, role))
    (namespace,) = cluster.get("", "namespaces", f"kubernetes.io/metadata.name={overlay}")
    level = namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"]
    assert level == ("baseline" if overlay == "pathways" else "restricted")
    cluster.kubectl(
        "delete", "deployments,statefulsets,jobs", "--all", "-n", overlay, "--wait=false"
    )


def test_the_jobs_of_a_rendered_jobset_are_valid_jobs(cluster):
    name = "a-name-of-sixty-characters-for-a-slice-with-sixteen-hosts-xx"
    overrides = [
        "deploy.trainer={tpu: v6e, topology: 8x8, pathways: true}",
        "deploy.sampler.max_replicas=8",
    ]
    cluster.apply(manifests(GKE, name, *overrides))
    (jobset,) = cluster.get(name, "jobsets")
    for part in jobset["spec"]["replicatedJobs"]:
        metadata = {"name": f"{jobset['metadata']['name']}-{part['name']}-0", "namespace": name}
        cluster.apply(
            [
                {
                    "apiVersion": "batch/v1",
                    "kind": "Job",
                    "metadata": metadata,
                    "spec": part["template"]["spec"],
                }
            ]
        )
    eventually(
        lambda: len(pods(cluster, name, "pathways")) == 16 and pods(cluster, name, "trainer")
    )
    cluster.kubectl("delete", "deployments,statefulsets,jobs", "--all", "-n", name, "--wait=false")


def test_a_run_on_tpus_from_apply_to_its_end(cluster):
    def add_pool(pool, topology, hosts, **labels):
        labels |= {
            "gke-nodepool": pool,
            "gke-tpu-accelerator": "tpu-v6e-slice",
            "gke-tpu-topology": topology,
        }
        for host in range(hosts):
            cluster.add_node(
                f"{pool}-{host}", {f"cloud.google.com/{k}": v for k, v in labels.items()}, chips=4
            )

    add_pool("slicea", "4x4", 4)
    add_pool("sliceb", "4x4", 4)
    add_pool("samplers", "2x2", 6, **{"gke-spot": "true"})
    cluster.apply(manifests(GKE, "run"))
    start_keeper(cluster, "run")

    trainers = nodes_of(cluster, "run", "trainer", 4)
    assert {node.partition("-")[0] for node in trainers} in ({"slicea"}, {"sliceb"})
    assert all(node.startswith("samplers") for node in nodes_of(cluster, "run", "sampler", 4))
    assert nodes_of(cluster, "run", "environment", 2) == ["cpu", "cpu"]

    cluster.kubectl("scale", "deployment/sampler", "--replicas=6", "-n", "run")
    assert len(set(nodes_of(cluster, "run", "sampler", 6))) == 6
    (secret,) = cluster.get("run", "secrets")
    assert len(base64.b64decode(secret["data"]["token"])) >= 32
    cluster.apply(manifests(GKE, "run"))
    assert replicas(cluster, "run")["sampler"] == 6
    assert sorted(nodes_of(cluster, "run", "trainer", 4)) == sorted(trainers)

    # A changed run file makes a new trainer, and the old one goes.
    (old,) = cluster.get("run", "jobs")
    cluster.apply(manifests(GKE, "run", "train.steps=600"))
    eventually(
        lambda: (
            [job["metadata"]["uid"] != old["metadata"]["uid"] for job in cluster.get("run", "jobs")]
            == [True]
        )
    )
    # With no kubelet to confirm that they have stopped, its pods would keep their slice for ever.
    old_pods = f"batch.kubernetes.io/job-name={old['metadata']['name']}"
    cluster.kubectl("delete", "pods", "-l", old_pods, "-n", "run", "--force", "--wait=false")
    assert len({node.partition("-")[0] for node in nodes_of(cluster, "run", "trainer", 4)}) == 1
    assert replicas(cluster, "run")["sampler"] == 6
    assert cluster.get("run", "secrets") == [secret]

    for pod in pods(cluster, "run", "trainer"):
        end_pod(cluster, pod, 0)
    stopped = {"keeper": 1, "rollout": 0, "sampler": 0, "environment-calculator": 0}
    eventually(lambda: replicas(cluster, "run") == stopped)


def test_a_preemption_costs_no_restart_and_a_bad_run_file_fails_at_once(cluster):
    overrides = ["deploy.trainer={tpu: v5e, topology: 4x4}", "faults.max_restarts=0"]
    cluster.apply(manifests(GKE, "spot", *overrides))
    eventually(lambda: len(pods(cluster, "spot", "trainer")) == 4)
    first = pods(cluster, "spot", "trainer")
    end_pod(cluster, first[0], 137, preempted=True)
    for pod, status in zip(first[1:], [75, 134, 134], strict=True):
        end_pod(cluster, pod, status)
    eventually(lambda: len(pods(cluster, "spot", "trainer")) == 4)
    (job,) = cluster.get("spot", "jobs")
    assert (job["status"].get("failed", 0), job["status"].get("conditions", [])) == (0, [])

    cluster.apply(manifests(CALCULATOR, "bad"))
    end_pod(cluster, eventually(lambda: pods(cluster, "bad", "trainer"))[0], 2)
    conditions = eventually(lambda: cluster.get("bad", "jobs")[0]["status"].get("conditions"))
    assert conditions[0]["reason"] == "PodFailurePolicy"

"""What `tunixctl manifests` makes of a run file, and what it refuses."""

import functools
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from tunix_common.config import load_run_file
from tunix_common.config.load import read_run_file
from tunix_common.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, InputError
from tunix_console.deploy import objects
from tunix_console.deploy.keeper import STATE, rescale
from tunix_console.deploy.layout import plan_layout
from tunix_console.deploy.objects import REPLICAS, job_specs, named, pod_spec, workload
from tunix_console.deploy.render import render
from tunix_console.deploy.run_file import deployed_run_file

REPOSITORY = Path(__file__).parents[2]
GKE = REPOSITORY / "examples/gke/run.yaml"
CALCULATOR = REPOSITORY / "examples/calculator/run.yaml"


@pytest.fixture(scope="module")
def rendered(need):
    need(None if shutil.which("kubectl") else "kubectl is not on the PATH")
    return functools.cache(lambda run_file, *overrides: render(*read_run_file(run_file, overrides)))


def only(found, kind):
    (one,) = (one for one in found if one["kind"] == kind)
    return one


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("deploy.trainer.topology=3x3", "v6e has no slice of the shape `3x3`. Choose from 1x1, "),
        ("deploy.trainer={tpu: v5p, topology: 4x4}", "v5p has no slice"),
        ("deploy.trainer={tpu: tpu7x, topology: 2x2x2}", "placement-policy-name"),
        ("deploy.trainer={tpu: v6e}", "give `tpu` and `topology` together"),
        ("deploy.sampler.topology=4x4", "spans 4 VMs"),
        ("deploy.sampler={}", "to both the trainer and the sampler"),
        (f"deploy.name={'n' * 64}", "64 characters, and Kubernetes leaves room for 63"),
        ("deploy.name=My_Run", "is no Kubernetes name"),
        (f"environments.0.name={'e' * 52}", "leaves room for 51"),
        ("deploy.bucket=null", "deploy.bucket"),
        ("deploy.rollout.memory=8GB", "deploy.rollout.memory"),
        ("deploy.env={MY-KEY: a}", "deploy.env"),
        ("deploy.tag=1.10", "so put it in quotes"),
    ],
)
def test_what_cannot_work_is_refused_with_the_cause(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan_layout(load_run_file(GKE, [override]))


def test_teachers_are_rendered_as_samplers_are(rendered):
    distill = ("train.algorithm=distill", "train.teacher=Qwen/Qwen3-32B")
    pods = "deploy.teacher={tpu: v6e, topology: 2x4, replicas: 2, max_replicas: 5}"
    found = rendered(GKE, *distill, pods)
    own = {one["kind"]: one for one in named(found, "teacher")}
    pod, samplers = pod_spec(own["Deployment"]), pod_spec(workload(found, "sampler"))
    (main,) = pod["containers"]
    assert main["args"][:2] == ["serve", "teacher"] and "/trainer:" in main["image"]
    assert main["resources"]["limits"]["google.com/tpu"] == 8
    assert pod["volumes"] == samplers["volumes"] and named(found, pod["serviceAccountName"])
    assert own["Deployment"]["metadata"]["annotations"][REPLICAS] == "2"
    scaler = own["HorizontalPodAutoscaler"]["spec"]
    assert (scaler["scaleTargetRef"]["name"], scaler["maxReplicas"]) == ("teacher", 5)
    labels = own["Deployment"]["spec"]["template"]["metadata"]["labels"]
    policy = own["NetworkPolicy"]["spec"]
    assert labels == own["Service"]["spec"]["selector"] | policy["podSelector"]["matchLabels"]
    assert policy["ingress"][0]["from"] == [
        {"podSelector": {"matchLabels": {objects.ROLE: "rollout"}}}
    ]
    network = yaml.safe_load(only(found, "ConfigMap")["data"]["run.yaml"])["network"]
    assert network["teachers"] == "teacher:7400"

    by_default = pod_spec(workload(rendered(GKE, *distill), "teacher"))
    assert by_default["nodeSelector"].items() <= samplers["nodeSelector"].items()
    assert not named(rendered(GKE), "teacher")


def deployed_episodes(*overrides):
    keys, config = read_run_file(GKE, overrides)
    return yaml.safe_load(deployed_run_file(keys, config, plan_layout(config)))["episodes"]


def test_a_bucket_turns_the_archive_on_unless_the_run_file_says_otherwise():
    archive = "gs://my-bucket/tunix/qwen3-calculator/episodes"
    assert deployed_episodes() == {"keep_steps": 10, "archive": archive}
    assert deployed_episodes("episodes.keep_steps=3") == {"keep_steps": 3, "archive": archive}
    assert deployed_episodes("episodes.keep_steps=null") == {"keep_steps": None}
    assert deployed_episodes("episodes.archive=null") == {"keep_steps": 10, "archive": None}
    with pytest.raises(InputError, match="a pod would lose the folder"):
        deployed_episodes("episodes={keep_steps: 3, archive: here}")


def test_a_path_outside_the_project_is_refused(rendered):
    with pytest.raises(
        InputError, match=r"environments\.0\.tasks: .* outside the run file's folder"
    ):
        rendered(GKE, "environments.0.tasks=../calculator/train.jsonl")


@pytest.mark.parametrize(
    ("tpu", "topology", "hosts", "chips"),
    [("v5e", "1x1", 1, 1), ("v6e", "2x4", 1, 8), ("v6e", "8x8", 16, 4), ("v5p", "2x2x2", 2, 4)],
)
def test_the_trainer_has_a_pod_for_each_vm(rendered, tpu, topology, hosts, chips):
    found = rendered(GKE, f"deploy.trainer={{tpu: {tpu}, topology: {topology}}}")
    job = only(found, "Job")
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == hosts
    assert pod_spec(job)["containers"][0]["resources"]["limits"] == {"google.com/tpu": chips}
    assert pod_spec(job)["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == topology
    train = yaml.safe_load(only(found, "ConfigMap")["data"]["run.yaml"])["train"]
    assert (train["hosts"], train["checkpoint_dir"]) == (
        hosts,
        "gs://my-bucket/tunix/qwen3-calculator/checkpoints",
    )


@pytest.mark.parametrize(
    ("override", "devices"),
    [
        ("seed=0", 4),
        ("deploy.sampler={tpu: tpu7x, topology: 2x2x1}", 8),
        ("sampler.tensor_parallel=2", 2),
        ("sampler.engine=jax", None),
    ],
)
def test_an_outside_engine_gets_all_of_its_pods_devices(rendered, override, devices):
    keys = yaml.safe_load(only(rendered(GKE, override), "ConfigMap")["data"]["run.yaml"])
    assert keys["sampler"].get("tensor_parallel") == devices


def test_the_pods_read_the_values_that_the_user_wrote(rendered, tmp_path):
    found = rendered(GKE, "rollout.template_args={commit: '4721e85', ids: {1: '1_000'}}")
    (tmp_path / "run.yaml").write_text(only(found, "ConfigMap")["data"]["run.yaml"])
    written = load_run_file(tmp_path / "run.yaml").rollout.template_args
    assert written == {"commit": "4721e85", "ids": {1: "1_000"}}


def test_compilations_outlive_a_trainers_pod_and_vllms_updates_stay_in_memory(rendered):
    found = rendered(GKE)
    (trainer,) = pod_spec(only(found, "Job"))["containers"]
    cache = "gs://my-bucket/tunix/qwen3-calculator/xla"
    assert {"name": "JAX_COMPILATION_CACHE_DIR", "value": cache} in trainer["env"]
    (sampler,) = pod_spec(workload(found, "sampler"))["containers"]
    assert {"name": "TMPDIR", "value": "/dev/shm"} in sampler["env"]
    assert {"name": "shm", "mountPath": "/dev/shm"} in sampler["volumeMounts"]


@pytest.mark.parametrize("doctor", [False, True])
def test_demonstrations_alone_take_no_samplers_tpu(rendered, doctor):
    shown = "environments=[{name: shown, demonstrations: shown.jsonl}]"
    overrides = [shown, "train.algorithm=sft", "deploy.sampler={}"]
    found = render(*read_run_file(GKE, overrides), doctor=doctor)
    deployed = {one["metadata"]["name"] for one in found if one["kind"] == "Deployment"}
    assert deployed == (set() if doctor else {"rollout", "keeper"})
    assert pod_spec(only(found, "Job"))["containers"][0]["resources"]["limits"]["google.com/tpu"]


def test_samplers_can_find_one_another_before_they_are_ready(rendered):
    samplers = workload(rendered(GKE), "sampler")["spec"]["selector"]["matchLabels"]
    services = [one["spec"] for one in rendered(GKE) if one["kind"] == "Service"]
    (service,) = (spec for spec in services if spec["selector"] == samplers)
    assert service["publishNotReadyAddresses"]


def test_each_hosted_environment_gets_its_own_deployment_and_a_remote_one_none(rendered):
    entry = "{name: %s, tasks: t.jsonl, %s}"
    entries = [
        entry % ("My_Code", 'class: "a:B", replicas: 3'),
        entry % ("far", 'address: "far.example:443"'),
    ]
    found = rendered(
        GKE, f"environments=[{', '.join(entries)}]", "deploy.environment={max_replicas: 9}"
    )
    own = named(found, "environment-my-code")
    assert {one["kind"] for one in own} == {
        "Deployment",
        "Service",
        "PodDisruptionBudget",
        "HorizontalPodAutoscaler",
    }
    deployment = only(own, "Deployment")
    assert pod_spec(deployment)["containers"][0]["args"][:2] == ["serve", "environment"]
    assert pod_spec(deployment)["containers"][0]["args"][-2:] == ["--name", "My_Code"]
    assert pod_spec(deployment)["runtimeClassName"] == "gvisor"
    assert deployment["metadata"]["annotations"][REPLICAS] == "3"
    assert (
        only(own, "HorizontalPodAutoscaler")["spec"]["scaleTargetRef"]["name"]
        == "environment-my-code"
    )
    assert not any("far" in one["metadata"]["name"] for one in found)


def test_an_operators_own_words_are_not_renamed_with_an_environments_objects(rendered):
    pods = "deploy.environment={node_selector: {pool: environment}, secrets: [environment]}"
    pod = pod_spec(workload(rendered(GKE, pods), "environment-calculator"))
    assert pod["nodeSelector"] == {"pool": "environment"}
    assert pod["volumes"][-1]["secret"]["secretName"] == "environment"


def test_a_tpu_pod_fits_the_smallest_vm(rendered):
    """A v5e VM of one chip has 24 cores and 48 GB, of which GKE keeps some."""
    found = rendered(GKE, "deploy.sampler={tpu: v5e, topology: 1x1}")
    requests = pod_spec(workload(found, "sampler"))["containers"][0]["resources"]["requests"]
    assert int(requests["cpu"]) <= 20 and int(requests["memory"].removesuffix("Gi")) <= 36


def test_a_jobset_shares_no_service_with_the_trainer_that_it_replaces(rendered):
    """Its controller leaves a Service of the subdomain's name as it finds it, selector and all."""
    jobset = only(rendered(GKE, "deploy.trainer.pathways=true"), "JobSet")
    assert "subdomain" not in jobset["spec"].get("network", {})


def test_no_manifest_holds_a_secret_or_a_count_that_an_operator_scales(rendered):
    found = rendered(GKE)
    assert "Secret" not in {one["kind"] for one in found}
    for name in ("rollout", "sampler", "environment-calculator"):
        assert "replicas" not in workload(found, name)["spec"]
    pods = [pod_spec(one) for one in found if one["kind"] in ("Deployment", "StatefulSet", "Job")]
    assert [pod["enableServiceLinks"] for pod in pods] == [False] * 6


def test_with_tls_the_probes_get_a_port_of_their_own(rendered):
    tls = "network.tls={certificate: /secrets/tls/tls.crt, key: /secrets/tls/tls.key}"
    found = rendered(GKE, tls, "deploy.secrets=[tls]")
    assert "tls.crt" in only(found, "ConfigMap")["data"]["run.yaml"]
    for name in ("keeper", "sampler"):
        (main,) = pod_spec(workload(found, name))["containers"]
        assert "/secrets/tls" in [mount["mountPath"] for mount in main["volumeMounts"]]
    assert main["args"][-2:] == ["--probes", f"0.0.0.0:{main['readinessProbe']['grpc']['port']}"]


def test_changing_only_the_samplers_pods_leaves_the_trainer_alone(rendered):
    assert only(rendered(GKE), "Job") == only(rendered(GKE, "deploy.sampler.replicas=9"), "Job")


def test_a_jobset_ends_at_bad_input_and_counts_no_interruption(rendered):
    """The message is the Job controller's, for a pod that its failure policy matches."""
    jobset = only(rendered(GKE, "deploy.trainer.pathways=true"), "JobSet")
    matched = job_specs(jobset)[0]["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"]
    assert matched == [EXIT_BAD_INPUT, EXIT_INTERRUPTED]
    ending, restarting = jobset["spec"]["failurePolicy"]["rules"]
    (pattern,) = ending["onJobFailureMessagePatterns"]
    message = "Container main for pod a/b failed with exit code {} matching FailJob rule at index 1"
    assert [bool(re.search(pattern, message.format(status))) for status in matched] == [True, False]
    assert restarting["action"] == "RestartJobSetAndIgnoreMaxRestarts"


def variables(pod):
    return {
        one["name"]: one.get("value") or one["valueFrom"] for one in pod["containers"][0]["env"]
    }


def test_pathways_starts_in_order_and_its_workers_write_the_checkpoints(rendered):
    jobset = only(rendered(GKE, "deploy.trainer.pathways=true"), "JobSet")
    head, (_, workers) = pod_spec(jobset), jobset["spec"]["replicatedJobs"]
    assert workers["dependsOn"] == [{"name": "head", "status": "Ready"}]
    assert "readinessProbe" not in head["containers"][0]  # It would wait for the workers.
    assert workers["template"]["spec"]["backoffLimit"] == 16
    proxy = {"containers": head["initContainers"][1:]}
    for end in (head, proxy):
        assert variables(end)["IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS"] == "true"
    assert variables(head)["ENABLE_PATHWAYS_PERSISTENCE"] == "1"
    platforms = [v["value"] for v in head["containers"][0]["env"] if v["name"] == "JAX_PLATFORMS"]
    assert platforms == ["proxy"]
    assert all("/cloud-pathways/" in one["image"] for one in head["initContainers"])


def test_the_spot_component_moves_pathways_workers(rendered, tmp_path):
    (tmp_path / "k8s").symlink_to(objects.K8S.resolve())
    parts = {"resources": ["k8s/overlays/pathways"], "components": ["k8s/components/spot"]}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(parts))
    built = list(yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", tmp_path])))
    for found in (built, rendered(GKE, "deploy.trainer.pathways=true", "deploy.trainer.spot=true")):
        workers = job_specs(only(found, "JobSet"))[1]["template"]["spec"]
        assert workers["nodeSelector"]["cloud.google.com/gke-spot"] == "true"


def test_a_pod_on_a_tpu_can_write_its_logs_and_has_its_metrics_read(rendered):
    for pod in map(pod_spec, [only(rendered(GKE), "Job"), workload(rendered(GKE), "sampler")]):
        (main,) = pod["containers"]
        mounts = {mount["mountPath"]: mount["name"] for mount in main["volumeMounts"]}
        assert {"name": mounts[variables(pod)["TPU_LOG_DIR"]], "emptyDir": {}} in pod["volumes"]
        assert variables(pod)["JAX_PLATFORMS"] == "tpu,cpu"
        assert 8431 in [port["containerPort"] for port in main["ports"]]
    recipe = (REPOSITORY / "docker/engine.Dockerfile").read_text()
    assert str(Path(re.search(r"JAX_COMPILATION_CACHE_DIR=(\S+)", recipe)[1]).parent) in mounts


@pytest.mark.parametrize(("given", "used"), [(10, 295), (600, 600)])
def test_a_trainer_on_a_tpu_has_all_of_a_maintenance_notice_to_save(rendered, given, used):
    found = rendered(GKE, f"faults.drain_timeout={given}")
    pod = pod_spec(only(found, "Job"))
    overrides = [word for word in pod["containers"][0]["args"] if "=" in word]
    config = load_run_file(GKE, [f"faults.drain_timeout={given}", *overrides])
    assert config.faults.drain_timeout == used == pod["terminationGracePeriodSeconds"] - 5
    assert pod_spec(workload(found, "sampler"))["terminationGracePeriodSeconds"] == given + 5


def test_the_run_file_sets_variables_and_takes_them_from_secrets(rendered):
    found = rendered(
        GKE,
        "deploy.env={A: 1, B: true, HF_TOKEN: {secret: hub, key: mine}, TMPDIR: /tmp}",
        "deploy.broker.env={A: $(B), WANDB_API_KEY: {secret: wandb, key: key}}",
    )
    broker, sampler, host = (
        variables(pod_spec(workload(found, name)))
        for name in ("broker", "sampler", "environment-calculator")
    )
    assert broker["WANDB_API_KEY"] == {"secretKeyRef": {"name": "wandb", "key": "key"}}
    assert (broker["A"], host["A"], host["B"], sampler["TMPDIR"]) == ("$$(B)", "1", "true", "/tmp")
    assert sampler["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "mine"}}
    assert "WANDB_API_KEY" not in host


@pytest.mark.parametrize("pathways", [False, True])
def test_the_doctor_takes_the_trainers_place_and_starts_nothing_else(rendered, pathways):
    override = f"deploy.trainer.pathways={pathways}"
    *others, doctor = render(*read_run_file(GKE, [override]), doctor=True)
    trainer = only(rendered(GKE, override), doctor["kind"])
    ours, theirs = (job_specs(one)[-1] for one in (doctor, trainer))
    assert ours["parallelism"] == theirs["parallelism"] == 4
    assert ours["template"]["spec"]["nodeSelector"] == theirs["template"]["spec"]["nodeSelector"]
    assert variables(pod_spec(doctor)) == variables(pod_spec(trainer))
    # Beside a run, it changes none of its objects, and the keeper does not take it for a trainer.
    services = [one for one in others if one["kind"] == "Service"]
    assert all(one in rendered(GKE, override) for one in others if one not in services)
    assert doctor["metadata"]["labels"] == {objects.ROLE: "doctor"}
    assert {one["kind"] for one in others}.isdisjoint({"Deployment", "StatefulSet", "Job"})
    names = [one["metadata"]["name"] for one in services]
    assert names == ["doctor", *filter(None, [pod_spec(doctor).get("subdomain")])]
    assert pod_spec(doctor)["containers"][0]["args"][0] == "doctor"


def test_the_bases_run_file_is_the_calculator_example():
    base, example = (
        read_run_file(path, [])[0] for path in (objects.K8S / "base/run.yaml", CALCULATOR)
    )
    for keys in (base, example):
        for key in ("run_dir", "network", "telemetry"):
            keys.pop(key, None)
        keys["train"].pop("checkpoint_dir", None)
    assert base == example


def test_the_keeper_starts_stops_and_restores_but_leaves_a_running_count_alone():
    def deployment(replicas, state=None):
        annotations = {REPLICAS: "4"} | ({STATE: state} if state else {})
        return {"metadata": {"annotations": annotations}, "spec": {"replicas": replicas}}

    assert rescale(deployment(1), is_over=None) == (4, "started")
    assert rescale(deployment(6, "started"), is_over=False) is None
    assert rescale(deployment(6, "started"), is_over=None) is None
    assert rescale(deployment(6, "started"), is_over=True) == (0, "stopped at 6")
    assert rescale(deployment(0, "stopped at 6"), is_over=None) is None
    assert rescale(deployment(0, "stopped at 6"), is_over=False) == (6, "started")


def test_the_images_install_the_packages_dependencies_at_pinned_versions():
    def names(lines):
        return {Requirement(line).name for line in lines if line and not line.startswith("#")}

    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    files = (REPOSITORY / "docker/requirements").iterdir()
    installed = names(line for path in files for line in path.read_text().splitlines())
    pins = (REPOSITORY / "constraints.txt").read_text()
    assert names(project["dependencies"]) <= installed <= names(pins.splitlines())


def test_the_default_image_has_the_libtpu_that_the_table_of_fits_was_made_with():
    python = re.search(r"BASE=python:([\d.]+)", (REPOSITORY / "docker/Dockerfile").read_text())[1]
    pins = map(Requirement, (REPOSITORY / "constraints.txt").read_text().splitlines())
    here = {"python_full_version": f"{python}.0"}
    (pin,) = (pin for pin in pins if pin.name == "libtpu" and pin.marker.evaluate(here))
    assert f"libtpu {str(pin.specifier)[2:]} " in (REPOSITORY / "docs/tpu.md").read_text()

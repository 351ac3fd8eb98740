"""Fits the objects of an overlay in `k8s/` to one run file. Any that it adds are copies of those."""

import hashlib
import json
import math
from typing import Any

from tunix_common.config import RunConfig
from tunix_common.config.deploy import FromSecret, Pods, Replicated
from tunix_common.errors import InputError
from tunix_console.deploy import objects
from tunix_console.deploy.doctor import as_doctor
from tunix_console.deploy.layout import ClusterLayout, NodePool, plan_layout
from tunix_console.deploy.objects import Object, job_specs, named, pod_spec, substitute, workload
from tunix_console.deploy.run_file import deployed_run_file
from tunix_console.deploy.sandboxes import with_sandboxes

_DRAIN_MARGIN_SECONDS = 5
# GKE gives a pod this long before it takes a VM away for maintenance.
_MAINTENANCE_NOTICE_SECONDS = 300
_PROBE_PORT = 7401
_PROBE_MARGIN = 3
# For each of Pathways' workers, as in xpk.
_WORKER_RESTARTS = 4
# Autoscaling adds a replica when the others hold this share of what they can.
_TARGET_LOAD = 0.7
# A teacher is kept busy by the group that it scores, and a few that wait to fill its next batch.
_TEACHER_GROUPS = 4


def render(
    keys: dict[str, Any],
    config: RunConfig,
    memory: dict[str, str] | None = None,
    doctor: bool = False,
) -> list[Object]:
    """The run's Kubernetes objects. `keys` is the run file as written, and `config` as checked.

    `memory` has the requests, by service, that replace the overlay's. With `doctor`, the objects
    run `tunixctl doctor` instead of the run.
    """
    layout, deploy = plan_layout(config), config.deploy
    found = _with_run_file(objects.build(layout.overlay), deployed_run_file(keys, config, layout))

    if config.teacher:
        found += _teachers(found, config, layout)
    for role, request in (memory or {}).items():
        pod_spec(workload(found, role))["containers"][0]["resources"]["requests"]["memory"] = (
            request
        )
    for role, image in [
        ("broker", "broker"),
        ("rollout", "rollout"),
        ("sampler", f"sampler-{config.sampler.engine}"),
        ("trainer", "trainer"),
    ]:
        _fit_pods(workload(found, role), config, getattr(deploy, role), image)
    broker, keeper = (pod_spec(workload(found, name)) for name in ("broker", "keeper"))
    keeper["containers"][0]["image"] = broker["containers"][0]["image"]
    _mount_secrets(keeper, deploy.secrets)
    _fit_storage(found, config, layout)
    if layout.sampler:
        sampler = pod_spec(workload(found, "sampler"))
        _fit_tpu(sampler, layout.sampler)
        if config.sampler.engine == "vllm":
            # Each update passes through a temporary folder, which a boot disk would make slow.
            _add_default(sampler, "TMPDIR", "/dev/shm")
        elif config.sampler.engine == "jax":
            _keep_compilations(sampler, config, layout)
    _fit_trainer(workload(found, "trainer"), config, layout)

    found += _replicate(
        found, "rollout", deploy.rollout, config.rollout.replicas, config.rollout.max_episodes
    )
    found += _replicate(
        found, "sampler", deploy.sampler, config.sampler.replicas, config.sampler.max_sequences
    )
    found = _with_environments(found, config, layout)
    if not config.needs_sampler:
        found = [one for one in found if one["metadata"]["name"] != "sampler"]

    for one in found:
        one["metadata"]["name" if one["kind"] == "Namespace" else "namespace"] = layout.namespace
        for subject in one.get("subjects", []):
            subject["namespace"] = layout.namespace
    if doctor:
        found = as_doctor(found)
        found[-1]["metadata"]["name"] += f"-{_digest(found[-1])}"
        return found
    if deploy.environment.sandboxes:
        found = with_sandboxes(found, layout.namespace)
    # A Job cannot be changed, so a changed trainer is a new Job, and the keeper deletes the old one.
    trainer = workload(found, "trainer")
    trainer["metadata"]["name"] += f"-{_digest(trainer)}"
    return [one for one in found if one is not trainer or config.train.steps != 0]


def _with_run_file(found: list[Object], text: str) -> list[Object]:
    """The ConfigMap is named after its content, so that a change restarts every pod."""
    (config_map,) = (one for one in found if one["kind"] == "ConfigMap")
    config_map["data"]["run.yaml"] = text
    return list(substitute(found, config_map["metadata"]["name"], f"run-{_digest(text)}"))


def _fit_pods(owner: Object, config: RunConfig, pods: Pods, image: str) -> None:
    pod = pod_spec(owner)
    pod["terminationGracePeriodSeconds"] = (
        math.ceil(config.faults.drain_timeout) + _DRAIN_MARGIN_SECONDS
    )
    (main,) = pod["containers"]
    main["image"] = pods.image or f"{config.deploy.images.rstrip('/')}/{image}:{config.deploy.tag}"
    main["resources"]["requests"] |= pods.model_dump(include={"cpu", "memory"}, exclude_none=True)
    _mount_secrets(pod, [*config.deploy.secrets, *pods.secrets])
    for name, value in (config.deploy.env | pods.env).items():
        main["env"] = [one for one in main.get("env", []) if one["name"] != name]
        main["env"].append(_variable(name, value))
    # The probe is the slower, so that a stuck service has logged its stacks before it is killed.
    liveness = main["livenessProbe"]
    liveness["failureThreshold"] = (
        math.ceil(config.faults.stuck_timeout / liveness["periodSeconds"]) + _PROBE_MARGIN
    )
    if config.network.tls:
        # Kubernetes' gRPC probes cannot speak TLS.
        main["args"] += ["--probes", f"0.0.0.0:{_PROBE_PORT}"]
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            if probe in main:
                main[probe]["grpc"]["port"] = _PROBE_PORT
    spot = (
        pod_spec(objects.read("components/spot/spot.yaml")[0])["nodeSelector"] if pods.spot else {}
    )
    if labels := spot | pods.node_selector:
        # Under Pathways, the trainer's nodes are those of its workers.
        job_specs(owner)[-1]["template"]["spec"].setdefault("nodeSelector", {}).update(labels)


def _mount_secrets(pod: Object, secrets: list[str]) -> None:
    for secret in dict.fromkeys(secrets):
        if secret == "token":
            raise InputError(
                "deploy: the Secret `token` is the run's own. Give yours another name."
            )
        source = {"secretName": secret, "defaultMode": 0o440}
        pod["volumes"].append({"name": f"secret-{secret}", "secret": source})
        mount = {"name": f"secret-{secret}", "mountPath": f"/secrets/{secret}"}
        pod["containers"][0]["volumeMounts"].append(mount)


def _teachers(found: list[Object], config: RunConfig, layout: ClusterLayout) -> list[Object]:
    """Copies of the overlay's sampler, in the trainer's image. They keep the sampler's account, which
    may use the bucket."""
    pattern = [one for one in named(found, "sampler") if one["kind"] != "ServiceAccount"]
    own: list[Object] = substitute(pattern, "sampler", "teacher")
    (policy,) = (one for one in own if one["kind"] == "NetworkPolicy")
    policy["spec"]["ingress"][0]["from"] = [
        {"podSelector": {"matchLabels": {objects.ROLE: "rollout"}}}
    ]
    deployment, pods = workload(own, "teacher"), config.deploy.teacher
    pod = pod_spec(deployment)
    pod["serviceAccountName"] = "sampler"
    _fit_pods(deployment, config, pods, "trainer")
    if layout.teacher:
        _fit_tpu(pod, layout.teacher)
        _keep_compilations(pod, config, layout)
    replicas = config.train.teacher_replicas
    return own + _replicate(own, "teacher", pods, replicas, _TEACHER_GROUPS, like="sampler")


def _fit_storage(found: list[Object], config: RunConfig, layout: ClusterLayout) -> None:
    for claim in workload(found, "broker")["spec"]["volumeClaimTemplates"] + named(
        found, "checkpoints"
    ):
        claim["spec"]["resources"]["requests"]["storage"] = config.deploy.storage
    if layout.checkpoint_dir and (claims := named(found, "checkpoints")):
        found.remove(*claims)
        pod = pod_spec(workload(found, "trainer"))
        for listed in (pod["volumes"], pod["containers"][0]["volumeMounts"]):
            listed[:] = [entry for entry in listed if entry["name"] != "checkpoints"]


def _fit_tpu(pod: Object, pool: NodePool) -> None:
    pod["nodeSelector"] |= pool.labels
    pod["containers"][0]["resources"]["limits"]["google.com/tpu"] = pool.tpu.chips_per_host


def _variable(name: str, value: str | FromSecret) -> Object:
    if isinstance(value, str):
        return {"name": name, "value": value.replace("$", "$$")}  # Or `$(NAME)` would be expanded.
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": value.secret, "key": value.key}}}


def _add_default(pod: Object, name: str, value: str) -> None:
    """Sets a variable, unless the run file has."""
    variables = pod["containers"][0]["env"]
    if all(one["name"] != name for one in variables):
        variables.append(_variable(name, value))


def _keep_compilations(pod: Object, config: RunConfig, layout: ClusterLayout) -> None:
    """A new pod has an empty disk, and compiling for a large model takes minutes."""
    if config.deploy.bucket:
        cache = f"{config.deploy.bucket.rstrip('/')}/{layout.namespace}/xla"
        _add_default(pod, "JAX_COMPILATION_CACHE_DIR", cache)


def _give_time_to_save(pod: Object) -> None:
    """A trainer saves on SIGTERM, which for a large model takes longer than any other's draining."""
    if pod["terminationGracePeriodSeconds"] < _MAINTENANCE_NOTICE_SECONDS:
        pod["terminationGracePeriodSeconds"] = _MAINTENANCE_NOTICE_SECONDS
        seconds = _MAINTENANCE_NOTICE_SECONDS - _DRAIN_MARGIN_SECONDS
        pod["containers"][0]["args"].append(f"faults.drain_timeout={seconds}")


def _fit_trainer(trainer: Object, config: RunConfig, layout: ClusterLayout) -> None:
    if not (pool := layout.trainer):
        return
    _give_time_to_save(pod_spec(trainer))
    job = job_specs(trainer)[-1]
    job["completions"] = job["parallelism"] = pool.tpu.hosts
    _fit_tpu(job["template"]["spec"], pool)
    if trainer["kind"] == "Job":
        _keep_compilations(pod_spec(trainer), config, layout)
    else:
        trainer["spec"]["failurePolicy"]["maxRestarts"] = config.faults.max_restarts
        job["backoffLimit"] = _WORKER_RESTARTS * pool.tpu.hosts
        flags = {
            "--instance_type": pool.pathways_type,
            "--gcs_scratch_location": f"{str(layout.checkpoint_dir).rpartition('/')[0]}/pathways",
        }
        for container in (
            pod_spec(trainer)["initContainers"] + job["template"]["spec"]["containers"]
        ):
            pairs = (argument.split("=", 1) for argument in container["args"])
            container["args"] = [f"{flag}={flags.get(flag, value)}" for flag, value in pairs]


def _replicate(
    found: list[Object], name: str, pods: Replicated, replicas: int, capacity: int, like: str = ""
) -> list[Object]:
    """Sets a Deployment's first replica count, and returns its autoscaler if it is to have one.

    That is the component's of the same name, or a copy of the one named `like`.
    """
    replicas = pods.replicas or replicas
    workload(found, name)["metadata"]["annotations"][objects.REPLICAS] = str(replicas)
    if not pods.max_replicas:
        return []
    if pods.max_replicas < replicas:
        raise InputError(
            f"deploy.{name}.max_replicas: {pods.max_replicas} is below its {replicas} replicas."
        )
    (scaler,) = named(objects.read("components/autoscaling/autoscalers.yaml"), like or name)
    scaler = substitute(scaler, like or name, name)
    scaler["spec"] |= {"minReplicas": replicas, "maxReplicas": pods.max_replicas}
    scaler["spec"]["metrics"][0]["pods"]["target"]["averageValue"] = (
        f"{round(capacity * _TARGET_LOAD * 1000)}m"
    )
    return [scaler]


def _with_environments(
    found: list[Object], config: RunConfig, layout: ClusterLayout
) -> list[Object]:
    pods = config.deploy.environment
    pattern = [one for one in named(found, "environment") if one["kind"] != "NetworkPolicy"]
    found = [one for one in found if one not in pattern]
    for name, service in layout.environments.items():
        environment = config.environment(name)
        own = json.loads(json.dumps(pattern))
        own += _replicate(own, "environment", pods, environment.replicas, environment.capacity)
        own = substitute(own, "environment", service)
        deployment = workload(own, service)
        for labelled in (deployment, deployment["spec"]["template"]):
            labelled["metadata"]["labels"][objects.ROLE] = "environment"
        # This must follow the renaming, which would also change a user's node label or Secret that
        # is called `environment`.
        _fit_pods(deployment, config, pods, "environment")
        pod = pod_spec(deployment)
        arguments = pod["containers"][0]["args"]
        arguments[:] = [*substitute(arguments, service, "environment"), "--name", name]
        if pods.gvisor:
            pod["runtimeClassName"] = "gvisor"
        elif pods.gvisor is False:
            pod.pop("runtimeClassName", None)
        found += own
    return found


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]

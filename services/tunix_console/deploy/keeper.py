"""Runs in a run's namespace, and does the four things that a manifest cannot.

1. It makes the run's token, once, so that no manifest holds it and no apply changes it.
2. It gives each Deployment its first replica count, once, so that no apply undoes a scaling.
3. It deletes trainers that a newer one has replaced, which frees their slice.
4. When the run is over it scales the Deployments to zero, and back if the run is extended.

It keeps no state but annotations, and the run goes on while it is away.
"""

import asyncio
import base64
import logging
import os
import secrets
import sys
from http import HTTPStatus
from pathlib import Path
from typing import Any

import grpc
from kubernetes import client
from kubernetes import config as kube_config

from tunix_common.config import RunConfig, load_run_file
from tunix_common.protos import broker_pb2_grpc
from tunix_common.protos.broker_pb2 import WatchRequest, WatchResponse
from tunix_common.rpc.channels import connect
from tunix_console.deploy.objects import REPLICAS, ROLE, Object

STATE = "tunix-platform/state"
"""On a Deployment: `started`, or `stopped at N` with the count to go back to."""

_DEPLOYMENTS = ("apps", "v1", "deployments")
_TRAINERS = [("batch", "v1", "jobs"), ("jobset.x-k8s.io", "v1alpha2", "jobsets")]
_PERIOD_SECONDS = 2
_log = logging.getLogger("keeper")


def rescale(deployment: Object, is_over: bool | None) -> tuple[int, str] | None:
    """The replica count and the state that a Deployment should get, or None to leave it alone.

    `is_over` is None while it is unknown whether the run has ended. Then nothing is stopped or
    restarted.
    """
    annotations = deployment["metadata"]["annotations"]
    state = annotations.get(STATE)
    if state is None:
        return int(annotations[REPLICAS]), "started"
    if state == "started" and is_over:
        return 0, f"stopped at {deployment['spec']['replicas']}"
    if state != "started" and is_over is False:
        return deployment["spec"]["replicas"] or int(state.split()[-1]), "started"
    return None


class Keeper:
    """The keeper's calls to the Kubernetes API. They are repeated every few seconds."""

    def __init__(self, api: Any, namespace: str, token_file: Path) -> None:
        self._core: Any = client.CoreV1Api(api)
        self._any: Any = client.CustomObjectsApi(api)
        self._namespace = namespace
        self._token_file = token_file

    def keep_token(self) -> None:
        """Creates the Secret `token` if it is missing, and copies it to the keeper's token file."""
        try:
            secret = self._core.read_namespaced_secret("token", self._namespace)
        except client.ApiException as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            body = {
                "metadata": {"name": "token"},
                "stringData": {"token": secrets.token_urlsafe(32)},
            }
            secret = self._core.create_namespaced_secret(self._namespace, body)
            _log.info("made the run's token")
        token = base64.b64decode(secret.data["token"])
        if not self._token_file.exists() or self._token_file.read_bytes() != token:
            self._token_file.write_bytes(token)

    def keep_workloads(self, run_has_ended: bool | None) -> None:
        """Deletes replaced trainers, and scales the Deployments.

        `run_has_ended` is what the broker says, or None while it does not answer.
        """
        is_over = self._keep_trainers() or run_has_ended
        group, version, plural = _DEPLOYMENTS
        for deployment in self._list(_DEPLOYMENTS, ROLE):
            metadata = deployment["metadata"]
            if REPLICAS in metadata.get("annotations", {}) and (
                change := rescale(deployment, is_over)
            ):
                _log.info("%s: %d replicas (%s)", metadata["name"], *change)
                patch = {
                    "metadata": {"annotations": {STATE: change[1]}},
                    "spec": {"replicas": change[0]},
                }
                self._any.patch_namespaced_custom_object(
                    group, version, self._namespace, plural, metadata["name"], patch
                )

    def _keep_trainers(self) -> bool:
        """Deletes all trainer Jobs but the newest. Returns whether that one completed or failed."""
        trainers = [
            (kind, one)
            for kind in _TRAINERS
            for one in self._list(kind, f"{ROLE}=trainer")
            if not one["metadata"].get("ownerReferences")
        ]
        if not trainers:
            return False
        trainers.sort(key=lambda pair: pair[1]["metadata"]["creationTimestamp"])
        for (group, version, plural), old in trainers[:-1]:
            _log.info("deleting %s, which a newer trainer replaces", old["metadata"]["name"])
            self._any.delete_namespaced_custom_object(
                group,
                version,
                self._namespace,
                plural,
                old["metadata"]["name"],
                propagation_policy="Background",
            )
        conditions = trainers[-1][1].get("status", {}).get("conditions", [])
        return any(
            c["type"] in ("Complete", "Completed", "Failed") and c["status"] == "True"
            for c in conditions
        )

    def _list(self, kind: tuple[str, str, str], selector: str) -> list[Object]:
        group, version, plural = kind
        try:
            found = self._any.list_namespaced_custom_object(
                group, version, self._namespace, plural, label_selector=selector
            )
        except client.ApiException as error:
            # A cluster need not have JobSets.
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return []
        return list(found["items"])


async def _has_ended(config: RunConfig) -> bool | None:
    async with connect(config, config.network.broker) as channel:
        try:
            update = (
                await broker_pb2_grpc.BrokerServiceStub(channel)
                .Watch(WatchRequest(), timeout=5)
                .read()
            )
        except grpc.aio.AioRpcError:
            return None
    return None if update is grpc.aio.EOF else update.state != WatchResponse.STATE_RUNNING


async def _keep(config: RunConfig, keeper: Keeper) -> None:
    while True:
        try:
            keeper.keep_token()
            keeper.keep_workloads(await _has_ended(config))
        except client.ApiException as error:
            _log.warning("the API server refused: %s", error.body or error.reason)
        await asyncio.sleep(_PERIOD_SECONDS)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    config = load_run_file(Path(sys.argv[1]), sys.argv[2:])
    assert config.network.token_file is not None
    if "KUBECONFIG" in os.environ:
        kube_config.load_kube_config()
    else:
        kube_config.load_incluster_config()
    asyncio.run(
        _keep(
            config, Keeper(client.ApiClient(), os.environ["NAMESPACE"], config.network.token_file)
        )
    )


if __name__ == "__main__":
    main()

"""Kubernetes: a pod for each sandbox, with the supervisor at the end of one exec stream."""

import contextlib
import math
import os
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..core.env import Context
from ..core.errors import RunError, UsageError, import_extra
from ..core.settings import SandboxSettings
from . import labels
from .container import default_image
from .exec_stream import bridge
from .supervised import IMAGE_COMMAND, MB, WORKDIR, Layout, Link, Supervised

HOPELESS = ("ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError", "CreateContainerError")
API_SECONDS = 30


class Cluster:
    """A Kubernetes client. Make one for each use, as the library's exec call patches the client that it is given."""

    def __init__(self, settings: SandboxSettings) -> None:
        self.library = kubernetes = import_extra("kubernetes", "k8s")
        configuration = kubernetes.client.Configuration()
        file = os.environ.get("KUBECONFIG", "~/.kube/config")
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                kubernetes.config.load_incluster_config(configuration)
                namespace = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text().strip()
            else:
                kubernetes.config.load_kube_config(file, client_configuration=configuration, persist_config=False)
                namespace = kubernetes.config.list_kube_config_contexts(file)[1]["context"].get("namespace")
        except (kubernetes.config.ConfigException, OSError) as error:
            raise UsageError(f"No Kubernetes cluster is configured ({error})\nSet KUBECONFIG to its file.") from error
        self.namespace = settings.namespace or namespace or "default"
        self.client = kubernetes.client.ApiClient(configuration)
        self.core = kubernetes.client.CoreV1Api(self.client)
        self.network = kubernetes.client.NetworkingV1Api(self.client)

    def call(self, method: Any, tolerate: Sequence[int] = (), **arguments: Any) -> Any:
        """The API's answer, or the HTTP status if it is one to tolerate."""
        with self._explained():
            try:
                return method(namespace=self.namespace, _request_timeout=API_SECONDS, **arguments)
            except self.library.client.ApiException as error:
                if error.status not in tolerate:
                    raise
                return error.status

    def execute(self, pod: str, command: Sequence[str]) -> Any:
        """A WebSocket to a command in a pod."""
        options = {"stdin": True, "stdout": True, "stderr": True, "tty": False, "_preload_content": False}
        with self._explained():
            method = self.core.connect_get_namespaced_pod_exec
            return self.library.stream.stream(method, pod, self.namespace, command=[*command], **options).sock

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client passes on the errors of three other libraries.
            detail = " ".join(str(getattr(error, "body", None) or error).split())
            raise RunError(f"Kubernetes, namespace {self.namespace}: {detail[:600]}") from error


def open_pod(context: Context, image: str | None, workdir: str | None, libraries: Sequence[Path]) -> Supervised:
    settings = context.sandbox
    sizes = (file.stat().st_size + 4096 for folder in libraries for file in folder.rglob("*") if file.is_file())
    settings = settings.model_copy(update={"disk_mb": settings.disk_mb + math.ceil(sum(sizes) / MB)})
    cluster = Cluster(settings)
    name = f"grpoctl-{uuid.uuid4().hex[:16]}"
    mounts = {f"/opt/libraries/{index}": path for index, path in enumerate(libraries)}

    def delete() -> None:
        with contextlib.suppress(RunError):  # `remove_pods` tries again, and warns.
            cluster.call(cluster.core.delete_namespaced_pod, name=name)

    with contextlib.ExitStack() as undo:
        _deny_network(cluster, labels.label(context))
        undo.callback(delete)
        pod = _manifest(name, labels.label(context), image or default_image(settings), settings)
        cluster.call(cluster.core.create_namespaced_pod, body=pod)
        _await_running(cluster, name, settings.start_timeout)
        stream = bridge(cluster.execute(name, IMAGE_COMMAND))

        def end() -> str:
            delete()
            return stream.end()

        layout = Layout(workdir or WORKDIR, list(mounts), task_image=image is not None)
        sandbox = undo.enter_context(Supervised(Link(stream.socket, end), layout, settings))
        for target, folder in mounts.items():
            for batch in _batches(folder, target):
                sandbox.write(batch)
        undo.pop_all()
    return sandbox


def remove_pods(context: Context) -> None:
    cluster = Cluster(context.sandbox)
    label = labels.label(context)
    cluster.call(cluster.core.delete_collection_namespaced_pod, label_selector=f"{labels.KEY}={label}")
    cluster.call(cluster.network.delete_namespaced_network_policy, tolerate=(403, 404), name=f"grpoctl-{label}")


def _manifest(name: str, label: str, image: str, settings: SandboxSettings) -> dict[str, Any]:
    # The supervisor keeps the limits themselves, and scores a breach. These are backstops, with room for it to act.
    limits = {"memory": f"{2 * settings.memory_mb + 256}Mi", "ephemeral-storage": f"{2 * settings.disk_mb + 1024}Mi"}
    container = {
        "name": "sandbox",
        "image": image,
        "command": ["sleep", str(settings.deadline)],
        "resources": {"requests": settings.requests, "limits": limits | settings.limits},
        "securityContext": {
            "runAsUser": 0,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"], "add": ["CHOWN", "DAC_OVERRIDE", "FOWNER"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    spec = {
        "containers": [container],
        "hostname": "sandbox",
        "restartPolicy": "Never",
        "activeDeadlineSeconds": settings.deadline,
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "nodeSelector": settings.node_selector,
        **({"runtimeClassName": settings.runtime} if settings.runtime else {}),
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {labels.KEY: label}}, "spec": spec}


def _deny_network(cluster: Cluster, label: str) -> None:
    policy = {
        "metadata": {"name": f"grpoctl-{label}", "labels": {labels.KEY: label}},
        "spec": {"podSelector": {"matchLabels": {labels.KEY: label}}, "policyTypes": ["Ingress", "Egress"]},
    }
    if cluster.call(cluster.network.create_namespaced_network_policy, tolerate=(403, 409), body=policy) == 403:
        warnings.warn(
            f"You may not create a NetworkPolicy in {cluster.namespace}, so the policy's code can use the network "
            "unless the namespace already denies it.",
            stacklevel=1,
        )


def _await_running(cluster: Cluster, name: str, timeout: float) -> None:
    deadline, pause = time.monotonic() + timeout, 0.1
    while (status := cluster.call(cluster.core.read_namespaced_pod, name=name).status).phase != "Running":
        waiting = [each.state.waiting for each in status.container_statuses or () if each.state.waiting]
        causes = [cause for cause in (status, *waiting, *(status.conditions or ())) if cause.reason]
        hopeless = status.phase != "Pending" or any(cause.reason in HOPELESS for cause in causes)
        if hopeless or time.monotonic() > deadline:
            said = "".join(f" {cause.reason}: {cause.message}" for cause in causes)
            when = "and will not start" if hopeless else f"after {timeout:g} s (sandbox.start_timeout)"
            raise RunError(f"The pod {name} is {status.phase} {when}.{said}")
        time.sleep(pause)
        pause = min(2 * pause, 2.0)


def _batches(folder: Path, target: str) -> Iterator[dict[str, bytes]]:
    batch, size = {}, 0
    for file in folder.rglob("*"):
        if file.is_file():
            batch[f"{target}/{file.relative_to(folder)}"] = content = file.read_bytes()
            size += len(content)
            if size > 8 * MB:
                yield batch
                batch, size = {}, 0
    yield batch

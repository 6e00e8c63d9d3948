"""Pods on a real API server. The node is a stand-in, which runs each exec in a podman container."""

import contextlib
import dataclasses
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from urllib.parse import parse_qs, urlparse

import pytest
from sandbox_fixtures import working_settings

from grpoctl import Context, RunError, UsageError, open_sandbox
from grpoctl.sandbox import exec_stream
from grpoctl.sandbox.choose import remove_leftovers

kubernetes = pytest.importorskip("kubernetes")
websockets = pytest.importorskip("websockets.sync.server")

TOOLS = f"{Path(__file__).parents[2] / '.venv/tools/bin'}:{os.environ['PATH']}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def write_config(folder, port, user):
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": user, "namespace": "episodes"}}],
        "clusters": [
            {"name": "test", "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": "cert.pem"}}
        ],
        "users": [{"name": user, "user": {"token": f"{user}-token"}}],
    }
    (folder / user).write_text(json.dumps(config))


@contextlib.contextmanager
def api_server(folder):
    programs = {name: shutil.which(name, path=TOOLS) for name in ("etcd", "kube-apiserver", "openssl")}
    if not all(programs.values()):
        pytest.skip("etcd, kube-apiserver or openssl is missing: run .ci/system with micromamba installed")
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run([programs["openssl"], *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder)
    (folder / "tokens").write_text("admin-token,admin,1,system:masters\ntrainer-token,trainer,2\n")
    port, store, peer = free_port(), f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    commands = {
        "etcd": f"""--unsafe-no-fsync --listen-client-urls={store} --advertise-client-urls={store}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}""",
        # With that gate off, the server passes an exec's WebSocket on to the node instead of translating it to SPDY.
        "kube-apiserver": f"""--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
            --tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens --authorization-mode=RBAC
            --service-account-key-file=key.pem --service-account-signing-key-file=key.pem --service-account-issuer=test
            --disable-admission-plugins=ServiceAccount --feature-gates=TranslateStreamCloseWebsocketRequests=false""",
    }
    for user in ("admin", "trainer"):
        write_config(folder, port, user)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for name, flags in commands.items():
            process = subprocess.Popen([programs[name], *flags.split()], cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        configuration = kubernetes.client.Configuration()
        kubernetes.config.load_kube_config(str(folder / "admin"), client_configuration=configuration)
        client = kubernetes.client.ApiClient(configuration)
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(Exception):
                kubernetes.client.CoreV1Api(client).create_namespace({"metadata": {"name": "episodes"}})
                break
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(0.3)
        yield client


class Node:
    """Schedules and starts pods that ask for no label but its own, and serves their execs."""

    def __init__(self, client, folder):
        self.client, self.core, self.folder = client, kubernetes.client.CoreV1Api(client), folder
        self.podman = working_settings("podman")
        self.stopped = threading.Event()
        self.connections = []

    def schedule(self):
        while not self.stopped.wait(0.1):
            for pod in self.core.list_pod_for_all_namespaces(field_selector="spec.nodeName=").items:
                with contextlib.suppress(kubernetes.client.ApiException):  # It may have been deleted meanwhile.
                    self.start(pod, pod.metadata.name, pod.metadata.namespace)

    def start(self, pod, name, namespace):
        if pod.spec.node_selector not in (None, {"pool": "cpu"}):
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no match"}
            status = {"conditions": [condition]}
        elif pod.spec.containers[0].image != self.podman.image:
            state = {"waiting": {"reason": "InvalidImageName", "message": "no such image"}}
            container = {"name": "sandbox", "image": "", "imageID": "", "ready": False, "restartCount": 0}
            status = {"containerStatuses": [container | {"state": state}]}
        else:
            binding = {"metadata": {"name": name}, "target": {"name": "node"}}
            self.core.create_namespaced_pod_binding(name, namespace, binding, _preload_content=False).read()
            status = {"phase": "Running"}
        self.core.patch_namespaced_pod_status(name, namespace, {"status": status})

    def execute(self, connection):
        self.connections.append(connection)
        program, *arguments = parse_qs(urlparse(connection.request.path).query)["command"]
        podman = ["podman", "run", "--rm", "-i", "--network=none", f"--runtime={self.podman.runtime}"]
        command = [*podman, *self.podman.arguments, self.podman.image, program, *arguments]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

            def answer():
                with contextlib.suppress(Exception):
                    while data := process.stdout.read1(32_768):
                        connection.send(b"\1" + data)

            threading.Thread(target=answer, daemon=True).start()
            with contextlib.suppress(Exception):
                for message in connection:
                    process.stdin.write(message[1:])
                    process.stdin.flush()
            process.stdin.close()
            process.wait()

    def pods(self, namespace="episodes"):
        return self.core.list_namespaced_pod(namespace).items

    def policies(self, namespace="episodes"):
        return kubernetes.client.NetworkingV1Api(self.client).list_namespaced_network_policy(namespace).items


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with api_server(folder) as client:
        node = Node(client, folder)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(folder / "cert.pem", folder / "key.pem")
        with websockets.serve(node.execute, "127.0.0.1", 0, ssl=tls, subprotocols=["v4.channel.k8s.io"]) as server:
            status = {
                "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": server.socket.getsockname()[1]}},
            }
            node.core.create_node({"metadata": {"name": "node"}, "status": status})
            threads = [threading.Thread(target=work, daemon=True) for work in (server.serve_forever, node.schedule)]
            for thread in threads:
                thread.start()
            yield node
            node.stopped.set()
            threads[1].join()


@pytest.fixture
def context(node, sandbox_cache, monkeypatch):
    """`context(deadline=60)` is a new run on the cluster, with those settings."""
    monkeypatch.setenv("KUBECONFIG", str(node.folder / "admin"))
    made = []

    def context(**changes):
        settings = node.podman.model_copy(update={"kind": "kubernetes", "runtime": None, **changes})
        made.append(Context(uuid.uuid4().hex, sandbox_cache, sandbox=settings))
        return made[-1]

    yield context
    for each in made:
        remove_leftovers(each)


def test_commands_files_and_libraries_travel_through_exec(node, context, tmp_path, monkeypatch):
    monkeypatch.setattr(exec_stream, "PING_SECONDS", 0.05)
    (tmp_path / "answer.py").write_text("VALUE = 42")
    with open_sandbox(context(), libraries=[tmp_path]) as sandbox:
        files = {"test_it.py": b"import answer\ndef test_it(): assert answer.VALUE == 42", "noise": os.urandom(2 << 20)}
        sandbox.write(files)
        assert sandbox.read() == files
        assert "1 passed" in sandbox.run([sandbox.python, "-m", "pytest", "-q"], 60).output
        assert sandbox.run(["sleep", "600"], 0.3).timed_out
        assert sandbox.start(["cat"]).ask("hello", 30) == "hello"
        assert len(node.pods()) == 1
    assert node.pods() == []


def test_a_pod_has_its_settings_and_no_credentials_or_network(node, context):
    node.core.create_namespace({"metadata": {"name": "other"}})
    kubernetes.client.NodeV1Api(node.client).create_runtime_class({"metadata": {"name": "gvisor"}, "handler": "runsc"})
    settings = {"namespace": "other", "node_selector": {"pool": "cpu"}, "deadline": 900, "runtime": "gvisor"}
    resources = {"requests": {"cpu": "250m"}, "limits": {"cpu": "2"}, "memory_mb": 384}
    with open_sandbox(context(**settings, **resources), node.podman.image):
        (pod,), (policy,) = node.pods("other"), node.policies("other")
    spec, resources = pod.spec, pod.spec.containers[0].resources
    assert (spec.node_selector, spec.active_deadline_seconds, spec.runtime_class_name) == (
        {"pool": "cpu"},
        900,
        "gvisor",
    )
    assert (resources.requests["cpu"], resources.limits["cpu"], resources.limits["memory"]) == ("250m", "2", "1Gi")
    assert spec.automount_service_account_token is spec.enable_service_links is False
    assert policy.spec.pod_selector.match_labels == pod.metadata.labels
    assert (policy.spec.policy_types, policy.spec.ingress, policy.spec.egress) == (["Ingress", "Egress"], None, None)


def test_the_pods_of_a_killed_run_are_removed_and_other_runs_keep_theirs(node, context):
    killed = context()
    script = f"""import os, pathlib
from grpoctl import Context, open_sandbox
from grpoctl.core.settings import SandboxSettings
context = Context({killed.owner!r}, pathlib.Path({str(killed.cache)!r}), sandbox=SandboxSettings(kind="kubernetes"))
sandbox = open_sandbox(context, {node.podman.image!r})
os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    with open_sandbox(context(), node.podman.image) as other:
        assert len(node.pods()) == len(node.policies()) == 2
        remove_leftovers(killed)
        assert len(node.pods()) == len(node.policies()) == 1
        assert other.run(["sh", "-c", "exit 7"], 30).status == 7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"node_selector": {"pool": "none"}, "start_timeout": 1}, "Pending after 1 s.*Unschedulable: no match"),
        ({"image": "absent"}, "will not start. InvalidImageName: no such image"),
        ({"requests": {"memory": "1Ti"}}, "must be less than or equal to memory limit"),
        ({"namespace": "absent"}, "namespaces .*absent.* not found"),
    ],
)
def test_a_pod_that_cannot_start_says_why_and_is_removed(node, context, changes, message):
    with pytest.raises(RunError, match=message):
        open_sandbox(context(**changes))
    assert node.pods() == []


def test_a_lost_stream_is_an_error_and_not_a_result(node, context):
    with open_sandbox(context(), node.podman.image) as sandbox:
        threading.Timer(0.2, node.connections[-1].close).start()
        with pytest.raises(RunError, match="The sandbox failed"):
            sandbox.run(["sleep", "600"], 600)
        assert node.pods() == []


def test_the_documented_role_is_enough_and_an_open_network_warns(node, context, monkeypatch):
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "get", "delete", "deletecollection"]},
        {"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["create", "get"]},
    ]
    access = kubernetes.client.RbacAuthorizationV1Api(node.client)
    access.create_namespaced_role("episodes", {"metadata": {"name": "pods"}, "rules": rules})
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "pods"}
    binding = {"metadata": {"name": "pods"}, "roleRef": role, "subjects": [{"kind": "User", "name": "trainer"}]}
    access.create_namespaced_role_binding("episodes", binding)
    time.sleep(0.5)  # The authoriser reads roles from a cache.
    monkeypatch.setenv("KUBECONFIG", str(node.folder / "trainer"))
    with pytest.warns(UserWarning, match="can use the network"), open_sandbox(context(), node.podman.image) as sandbox:
        assert sandbox.run(["sh", "-c", "exit 7"], 30).status == 7
    assert node.pods() == []


def test_no_configuration_names_the_cure(context, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    with pytest.raises(UsageError, match="Set KUBECONFIG"):
        open_sandbox(dataclasses.replace(context(), cache=tmp_path), "image")

"""A real Kubernetes API server. With no nodes or controllers, it checks and stores, and runs nothing."""

import json
import secrets
import ssl
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.harness import Process, wait_for
from tests.harness.ports import free_port
from tests.harness.programs import program
from tests.harness.secured import write_certificate


@contextmanager
def api_server(folder, kubeconfig):
    """Yields an httpx client once it is ready. `kubeconfig` is written, and leads to it."""
    etcd, server = program("etcd"), program("kube-apiserver")
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token = free_port(), secrets.token_hex()
    url, certificate, key = f"https://127.0.0.1:{port}", folder / "server.crt", folder / "server.key"
    write_certificate(folder, "server")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    _write_kubeconfig(kubeconfig, {"server": url, "certificate-authority": str(certificate)}, token)
    etcd_flags = [
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    server_flags = [
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        f"--service-account-issuer={url}",
        f"--service-account-key-file={certificate}",
        f"--service-account-signing-key-file={key}",
    ]
    with ExitStack() as stack:
        stack.enter_context(Process([etcd, *etcd_flags], folder / "etcd.log"))
        process = stack.enter_context(Process([server, *server_flags], folder / "kube-apiserver.log"))
        trust, login = ssl.create_default_context(cafile=certificate), {"Authorization": f"Bearer {token}"}
        api = httpx.Client(base_url=url, headers=login, verify=trust, trust_env=False, timeout=60)

        def is_ready():
            with suppress(httpx.TransportError):
                return api.get("/readyz").is_success

        with api:
            process.wait_until(is_ready, "the API server", interval=0.2)
            yield api


def _write_kubeconfig(file, cluster, token):
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    file.touch(mode=0o600)
    file.write_text(json.dumps(config))


def add_kind(api, group, version, kind):
    """Stands in for an operator's definition of its kind. Unlike that, it takes any fields."""
    plural, anything = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    definition = {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": anything}}
            ],
        },
    }
    api.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition).raise_for_status()
    wait_for(lambda: kind in api.get(f"/apis/{group}/{version}").text, f"the kind {kind}")

"""Runs a rendered pod as a plain process, with its secrets, volumes, variables and probes."""

import base64
import re
from pathlib import Path

from tailrace.local.children import TAILRACE
from tests.harness import Service, get
from tests.harness.ports import free_port
from tests.system.kubernetes.helm import container_of, pod_of


def expand(text, variables):
    """As Kubernetes reads arguments and values: `$(NAME)` is that variable if it is set, and `$$` is `$`."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda at: variables.get(at[1], at[0]) if at[1] else "$", text)


class Kubelet:
    """Volumes are folders in `folder`. `secrets` are the user's own, as text by name and key."""

    def __init__(self, folder, objects, secrets=None):
        self.folder, self.deployments, self.secrets = folder, objects["Deployment"], dict(secrets or {})
        for name, secret in objects.get("Secret", {}).items():
            self.secrets[name] = {
                key: base64.b64decode(data).decode() for key, data in secret["data"].items()
            }

    def command(self, name):
        """The arguments and the variables of a Deployment's pod, whose volumes it fills."""
        container = container_of(self.deployments[name])
        volumes = {volume["name"]: volume for volume in pod_of(self.deployments[name])["volumes"]}
        mounts = {
            one["mountPath"]: self._fill(name, volumes[one["name"]]) for one in container["volumeMounts"]
        }
        env = {}
        for variable in container["env"]:
            source = variable.get("valueFrom")
            if source == {"fieldRef": {"fieldPath": "status.podIP"}}:
                env[variable["name"]] = "127.0.0.1"
            elif source:
                reference = source["secretKeyRef"]
                env[variable["name"]] = self.secrets[reference["name"]][reference["key"]]
            else:
                env[variable["name"]] = expand(variable["value"], env)
        arguments = [expand(word, env) for word in container["args"]]
        # The chart names its paths only in variables.
        mounted = re.compile(f"^(file://)?({'|'.join(mounts)})(?=/|$)")
        env = {
            key: mounted.sub(lambda at: f"{at[1] or ''}{mounts[at[2]]}", text) for key, text in env.items()
        }
        return arguments, env

    def start(self, name, env=None):
        arguments, own = self.command(name)
        return Pod(self.deployments[name], arguments, own | (env or {}), self.folder / f"{name}.log")

    def _fill(self, pod, volume):
        if claim := volume.get("persistentVolumeClaim"):
            folder = Path(self.folder, "claims", claim["claimName"])
        else:
            folder = Path(self.folder, pod, volume["name"])
        folder.mkdir(parents=True, exist_ok=True)
        for source in volume.get("projected", {}).get("sources", []):
            for item in source["secret"]["items"]:
                (folder / item["path"]).write_text(self.secrets[source["secret"]["name"]][item["key"]])
        return folder


class Pod(Service):
    """It listens on loopback, and on a free port in place of its container's."""

    def __init__(self, deployment, arguments, env, log_file):
        self.container, self.labels = (
            container_of(deployment),
            deployment["spec"]["template"]["metadata"]["labels"],
        )
        (declared,), port = self.container["ports"], free_port()
        changes = {"host=0.0.0.0": "host=127.0.0.1", f"port={declared['containerPort']}": f"port={port}"}
        for old, new in changes.items():
            (place,) = [place for place, word in enumerate(arguments) if word.endswith(old)]
            arguments[place] = arguments[place].replace(old, new)
        super().__init__([*TAILRACE, *arguments], log_file, port, env)

    def probe(self, kind):
        """The status and the text that the `startup`, `liveness` or `readiness` probe gets."""
        request = self.container[f"{kind}Probe"]["httpGet"]
        assert request["port"] == self.container["ports"][0]["name"]
        return get(self.url + request["path"])

    def is_ready(self):
        return all(self.probe(kind)[0] == 200 for kind in ("startup", "liveness", "readiness"))

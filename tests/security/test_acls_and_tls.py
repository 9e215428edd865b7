"""A Kafka as a company runs it: TLS, SASL, and no right that `tailrace topics` does not list."""

import datetime
import ipaddress
import json
from contextlib import closing

import pytest
from aiokafka.conn import create_conn
from aiokafka.protocol.admin import CreateAclsRequest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tailrace.ports import free_port
from tests.harness import Broker, Stack, run
from tests.harness.waiting import block_on
from tests.stack.support import ask, client

# One mechanism each, so that one run tries all three.
MECHANISMS = {"admin": "PLAIN", "gateway": "PLAIN", "pipeline": "SCRAM-SHA-512", "engine": "SCRAM-SHA-256"}
MODULES = "org.apache.kafka.common.security"


def password(user):
    return f"{user}-secret"


def write_certificate(folder, name):
    """Self-signed, so it is its own authority. Writes NAME.crt, NAME.key, and both as NAME.pem."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    public = builder.add_extension(address, critical=False).sign(key, hashes.SHA256()).public_bytes(pem)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    for suffix, content in {"crt": public, "key": private, "pem": private + public}.items():
        (folder / f"{name}.{suffix}").write_bytes(content)


class SecuredBroker(Broker):
    """`address` is a superuser's way in, for the test alone. Tailrace gets `sasl` or `mutual_tls`."""

    def __init__(self, folder):
        port, controller, sasl, mutual = (free_port() for _ in range(4))
        self.sasl, self.mutual_tls = f"127.0.0.1:{sasl}", f"127.0.0.1:{mutual}"
        write_certificate(folder, "broker")
        write_certificate(folder, "client")
        users = " ".join(f'user_{user}="{password(user)}"' for user in ("admin", "gateway"))
        plain = f"{MODULES}.plain.PlainLoginModule required {users};"
        scram = f"{MODULES}.scram.ScramLoginModule required;"
        properties = {
            "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller},"
            f"SASL_SSL://{self.sasl},SSL://{self.mutual_tls}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,"
            "SASL_SSL:SASL_SSL,SSL:SSL",
            "controller.quorum.voters": f"1@127.0.0.1:{controller}",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:admin;User:CN=client",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": str(folder / "broker.pem"),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": str(folder / "client.crt"),
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": plain,
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram,
        }
        format_args = [
            f"--add-scram={mechanism}=[name={user},password={password(user)}]"
            for user, mechanism in MECHANISMS.items()
            if mechanism != "PLAIN"
        ]
        super().__init__(folder, port, properties, format_args=format_args)

    def login(self, user):
        return {
            "TAILRACE_KAFKA": self.sasl,
            "TAILRACE_KAFKA_SECURITY_PROTOCOL": "SASL_SSL",
            "TAILRACE_KAFKA_CA_FILE": self.folder / "broker.crt",
            "TAILRACE_KAFKA_SASL_MECHANISM": MECHANISMS[user],
            "TAILRACE_KAFKA_USERNAME": user,
            "TAILRACE_KAFKA_PASSWORD": password(user),
        }

    async def grant(self, user, rules):
        resources, operations, literal, allow = {"topic": 2, "group": 3}, {"Read": 3, "Write": 4}, 3, 3
        with closing(await create_conn("127.0.0.1", self.port)) as connection:
            for rule in rules:
                resource = (resources[rule["resource_type"]], rule["name"], literal)
                for name in rule["operations"]:
                    request = CreateAclsRequest(*resource, f"User:{user}", "*", operations[name], allow)
                    assert (await connection.send(request)).creation_responses[0][0] == 0


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with SecuredBroker(tmp_path_factory.mktemp("secured")) as broker:
        broker.wait_ready()
        rules = json.loads(run("topics", "--json", env=broker.login("admin")).stdout)["acls"]
        for user in ("gateway", "pipeline", "engine"):
            block_on(broker.grant(user, rules[user]))
        yield broker


def test_each_service_works_with_only_the_printed_acls(secured, script_model, tmp_path):
    too_early = run("pipeline", "--kafka-wait", 3, env=secured.login("pipeline"))
    assert too_early.returncode == 2
    assert "`tailrace topics --create`" in too_early.stderr.splitlines()[-1]

    with Stack(secured.sasl, tmp_path, prefix="tailrace") as stack:
        engine = stack.add_script_engine(script_model, env=secured.login("engine"))
        stack.add_pipeline(env=secured.login("pipeline"))
        stack.add_gateway(env=secured.login("gateway"))
        assert run("topics", "--create", env=secured.login("admin")).returncode == 0
        answer = ask(stack.wait_ready().url, "Under lock and key.")
        assert answer.choices[0].message.content == "Under lock and key."
        assert Stack(secured, tmp_path, prefix="tailrace").metrics_record(answer.id)["status"] == "completed"

        # Storing, and moving a stream to another engine, use topics that a plain request does not.
        text = "one two three four five six seven eight " * 4
        with client(stack.url) as sdk:
            options = {"engine_options": {"text": text, "step_ms": 50}}
            events = sdk.responses.create(model="m", input="Go", stream=True, extra_body=options)
            next(event for event in events if event.type == "response.output_text.delta")
            engine.restart()
            done = [*events][-1].response
            assert sdk.responses.retrieve(done.id).output_text == text
        assert [service.terminate() for service in stack.pipelines] == [0]
    for service in stack.services:
        assert "secret" not in service.log and "Authoriz" not in service.log


def test_mutual_tls(secured):
    flags = [
        "--kafka",
        secured.mutual_tls,
        "--kafka-security-protocol",
        "SSL",
        "--prefix",
        "mutual",
        "--lanes",
        1,
    ]
    flags += ["--kafka-ca-file", secured.folder / "broker.crt"]
    anonymous = run("topics", "--create", *flags, "--kafka-wait", 1)
    assert (anonymous.returncode, anonymous.stderr.count("\n")) == (2, 1)
    flags += [
        "--kafka-cert-file",
        secured.folder / "client.crt",
        "--kafka-key-file",
        secured.folder / "client.key",
    ]
    assert "mutual.tokens (exists" in run("topics", "--create", *flags).stdout


@pytest.mark.parametrize(
    ("user", "change", "sentence"),
    [
        ("gateway", {"TAILRACE_KAFKA_PASSWORD": "not-the-secret"}, "refused the login"),
        ("pipeline", {"TAILRACE_KAFKA_PASSWORD": "not-the-secret"}, "refused the login"),
        ("gateway", {"TAILRACE_KAFKA_CA_FILE": None}, "is not trusted"),
    ],
    ids=["plain", "scram", "certificate"],
)
def test_a_refused_connection_gets_one_sentence(secured, user, change, sentence):
    result = run("up", "--port", free_port(), "--engine", "script", env=secured.login(user) | change)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert sentence in result.stderr and "secret" not in result.stderr

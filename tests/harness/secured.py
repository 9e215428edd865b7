"""A Kafka as a company runs it: TLS, SASL and ACLs."""

import datetime
import ipaddress

from confluent_kafka.admin import AclBinding, AdminClient
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.harness.brokers import Broker
from tests.harness.ports import free_port
from tests.harness.waiting import TIMEOUT

# One mechanism each, so that one run tries all three.
MECHANISMS = {
    "admin": "PLAIN",
    "gateway": "PLAIN",
    "dispatcher": "PLAIN",
    "pipeline": "SCRAM-SHA-512",
    "engine": "SCRAM-SHA-256",
}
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
        users = " ".join(
            f'user_{user}="{password(user)}"' for user in MECHANISMS if MECHANISMS[user] == "PLAIN"
        )
        plain = f"{MODULES}.plain.PlainLoginModule required {users};"
        scram = f"{MODULES}.scram.ScramLoginModule required;"
        oauth = (
            f'{MODULES}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
        )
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
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
            # It takes unsigned JWTs, and ends each of their sessions after two seconds.
            "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": oauth,
            "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms": "2000",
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

    def grant(self, user, rules):
        bindings = [
            AclBinding(
                rule["resource_type"].upper(),
                rule["name"],
                "LITERAL",
                f"User:{user}",
                "*",
                name.upper(),
                "ALLOW",
            )
            for rule in rules
            for name in rule["operations"]
        ]
        admin = AdminClient({"bootstrap.servers": self.address})
        for created in admin.create_acls(bindings).values():
            created.result(TIMEOUT)

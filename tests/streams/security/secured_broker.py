"""A real broker with the authorizer enabled and a listener for each authentication method."""

import shlex
import subprocess
import uuid
from pathlib import Path
from typing import Any

import msgspec
from click.testing import CliRunner, Result
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)

from streams.cli.main import main
from streams.kafka.local import HOST, LocalKafka, find_free_port
from streams.settings.kafka import KafkaSettings, SaslSettings, TlsSettings
from tests.live import wait_until

PASSWORD = "hush-1f9c"
LISTENERS = {"TLS": "SSL", "MUTUAL": "SSL", "SASL": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT"}
USERS = ("worker", "submitter", "executor", "collector", "reader", "operator", "ml", "nobody")
OPERATIONS = {operation.name.replace("_", ""): operation for operation in AclOperation}
RESOURCES = {"--topic": "TOPIC", "--group": "GROUP", "--transactional-id": "TRANSACTIONAL_ID"}


class SecuredKafka:
    """A broker whose anonymous PLAINTEXT user is the superuser. All other principals start with no permissions."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.ports = directory, {name: find_free_port() for name in LISTENERS}
        for name, authority in (("ca", None), ("broker", "ca"), ("worker", "ca"), ("stranger", None)):
            self._create_certificate(name, authority)
        _run_openssl(directory, f"pkey -in worker.key -aes128 -passout pass:{PASSWORD} -out locked.key")
        (directory / "broker.pem").write_text(
            (directory / "broker.key").read_text() + (directory / "broker.crt").read_text()
        )
        scram = [f"--add-scram=SCRAM-SHA-{bits}=[name=worker,password={PASSWORD}]" for bits in (256, 512)]
        self.kafka = LocalKafka(directory / "kafka", properties=self._build_properties(), format_arguments=scram)

    def build_settings(self, user: str, prefix: str, listener: str = "SASL", mechanism: Any = "PLAIN") -> KafkaSettings:
        protocol: Any = LISTENERS[listener]
        client_certificate = {
            "cert_file": self.get_path(f"{user}.crt"),
            "key_file": self.get_path("locked.key"),
            "key_password": PASSWORD,
        }
        tls = TlsSettings(ca_file=self.get_path("ca.crt"), **client_certificate if listener == "MUTUAL" else {})
        return KafkaSettings(
            broker=f"{HOST}:{self.ports[listener]}",
            prefix=prefix,
            partitions=2,
            protocol=protocol,
            tls=tls if protocol.endswith("SSL") else None,
            sasl=SaslSettings(mechanism=mechanism, username=user, password=PASSWORD) if "SASL" in protocol else None,
        )

    def build_admin_settings(self, prefix: str, **overrides: Any) -> KafkaSettings:
        return KafkaSettings(broker=self.kafka.address, prefix=prefix, partitions=2, **overrides)

    def create_admin_client(self) -> AdminClient:
        return AdminClient({"bootstrap.servers": self.kafka.address, "log_level": 0})

    def apply_acls(self, commands: str) -> None:
        """Create the ACLs in `commands`, the output of `lowtide acls`, and wait until they are visible."""
        admin = self.create_admin_client()
        bindings = [binding for line in commands.splitlines() for binding in _parse_acl_bindings(line)]
        for created in admin.create_acls(bindings).values():
            created.result()
        wildcards = (ResourcePatternType.ANY, None, None, AclOperation.ANY, AclPermissionType.ANY)
        match_all = AclBindingFilter(ResourceType.ANY, None, *wildcards)
        wait_until(lambda: set(bindings) <= set(admin.describe_acls(match_all).result()), interval_seconds=0.02)

    def get_path(self, name: str) -> str:
        return str(self.directory / name)

    def _create_certificate(self, name: str, authority: str | None) -> None:
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
        request = f"req -x509 {key} -out {name}.crt -days 2 -subj /CN={name} -addext"
        signing_options = (
            f"subjectAltName=IP:{HOST} -addext basicConstraints=CA:FALSE -CA {authority}.crt -CAkey {authority}.key"
        )
        _run_openssl(
            self.directory, f"{request} {signing_options if authority else 'keyUsage=keyCertSign,digitalSignature'}"
        )

    def _build_properties(self) -> dict[str, str]:
        listeners = [f"{name}://{HOST}:{port}" for name, port in self.ports.items()]
        protocols = LISTENERS | {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"}
        users = " ".join(f'user_{user}="{PASSWORD}"' for user in USERS)
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        plain = f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
        return {
            "listeners": ",".join([f"PLAINTEXT://{HOST}:{{port}},CONTROLLER://{HOST}:{{controller_port}}", *listeners]),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.get_path("broker.pem"),
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.get_path("ca.crt"),
            "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasl.plain.sasl.jaas.config": plain,
            "listener.name.sasl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl.scram-sha-512.sasl.jaas.config": scram,
            "listener.name.clear.sasl.enabled.mechanisms": "SCRAM-SHA-256",
            "listener.name.clear.scram-sha-256.sasl.jaas.config": scram,
        }


def generate_prefix() -> str:
    return f"test-{uuid.uuid4().hex[:8]}."


def build_environment(kafka: KafkaSettings) -> dict[str, str]:
    """Return the `kafka` settings as LOWTIDE_* environment variables."""

    def flatten_table(prefix: str, table: dict[str, Any]) -> dict[str, str]:
        variables: dict[str, str] = {}
        for key, value in table.items():
            name = f"{prefix}_{key.upper()}"
            variables |= flatten_table(name, value) if isinstance(value, dict) else {name: str(value)} if value else {}
        return variables

    return flatten_table("LOWTIDE_KAFKA", msgspec.to_builtins(kafka))


def invoke_cli(kafka: KafkaSettings, *arguments: str, **options: Any) -> Result:
    return CliRunner().invoke(main, arguments, env=build_environment(kafka), catch_exceptions=False, **options)


def _run_openssl(directory: Path, arguments: str) -> None:
    subprocess.run(["openssl", *arguments.split()], cwd=directory, check=True, capture_output=True)


def _parse_acl_bindings(line: str) -> list[AclBinding]:
    arguments = [word for word in shlex.split(line)[1:] if word != "--add"]
    pairs = list(zip(arguments[::2], arguments[1::2], strict=True))
    principal, pattern = dict(pairs)["--allow-principal"], dict(pairs).get("--resource-pattern-type", "literal")
    return [
        AclBinding(RESOURCES[flag], name, pattern, principal, "*", OPERATIONS[operation.upper()], "ALLOW")
        for flag, name in pairs
        if flag in RESOURCES
        for option, operation in pairs
        if option == "--operation"
    ]

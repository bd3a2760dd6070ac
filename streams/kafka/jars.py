"""Downloads and caches Apache Kafka's jars, verifies their pinned hashes, and locates a Java runtime."""

import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

from policies.errors import LowtideError

KAFKA_VERSION = "4.1.2"
MAVEN_COORDINATES = f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}+org.slf4j:slf4j-simple:1.7.36"
JAVA_VERSION = 17
CHECKSUM_FILE = Path(__file__).with_name("jars.sha256")


@cache
def build_java_command() -> list[str]:
    """Return the `java` command with Kafka on its class path. The first call downloads any missing jars."""
    from jgo.exec import JavaLocator

    classpath = os.pathsep.join(map(str, ensure_kafka_jars()))
    try:
        java = JavaLocator().locate(JAVA_VERSION)
    except Exception as error:
        raise LowtideError(
            f"The local Kafka needs Java {JAVA_VERSION} or newer: install it, or use --broker."
        ) from error
    return [str(java), "-cp", classpath]


def ensure_kafka_jars() -> list[Path]:
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lowtide" / f"kafka-{KAFKA_VERSION}"
    directory.mkdir(parents=True, exist_ok=True)
    expected_digests = {name: digest for digest, name in map(str.split, CHECKSUM_FILE.read_text().splitlines())}
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if missing_digests := {
            name: digest for name, digest in expected_digests.items() if _compute_digest(directory / name) != digest
        }:
            _download_jars(missing_digests, directory)
    return [directory / name for name in expected_digests]


def _download_jars(missing_digests: dict[str, str], directory: Path) -> None:
    import jgo

    print(f"Downloading Apache Kafka {KAFKA_VERSION} (43 MB, once) to {directory} ...", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            downloaded_jars = {
                jar.name: jar for jar in jgo.build(MAVEN_COORDINATES, cache_dir=Path(temporary_directory)).all_jars
            }
        except Exception as error:
            raise LowtideError(
                f"Cannot download Kafka ({type(error).__name__}): check the network, or use --broker."
            ) from error
        for name, digest in missing_digests.items():
            if name not in downloaded_jars or _compute_digest(downloaded_jars[name]) != digest:
                raise LowtideError(
                    f"{name} does not match its pinned hash, so Kafka was not started: "
                    "delete that file from ~/.m2/repository and try again."
                )
            shutil.copyfile(downloaded_jars[name], directory / name)


def _compute_digest(file: Path) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else None

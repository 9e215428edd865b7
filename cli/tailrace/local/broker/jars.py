"""Fetches the pinned jars once, and checks them."""

import hashlib
import http.client
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tailrace.local.broker.cache import cache_dir, filling
from tailrace_runtime.errors import UserError

ATTEMPTS = 3
MAX_JAR_BYTES = 64 << 20


@dataclass(frozen=True)
class Jar:
    group: str
    artifact: str
    version: str
    sha256: str

    @property
    def name(self) -> str:
        return f"{self.artifact}-{self.version}.jar"

    @property
    def repository_path(self) -> str:
        return "/".join([*self.group.split("."), self.artifact, self.version, self.name])

    def is_in(self, folder: Path) -> bool:
        try:
            return self.matches((folder / self.name).read_bytes())
        except OSError:
            return False

    def matches(self, data: bytes) -> bool:
        return hashlib.sha256(data).hexdigest() == self.sha256


def pinned() -> list[Jar]:
    lines = Path(__file__).with_name("jars.txt").read_text().splitlines()
    return [Jar(*line.replace(":", " ").split()) for line in lines if not line.startswith("#")]


def ensure_jars(mirror: str | None = None) -> list[Path]:
    """Return the class path, and download only the jars that are missing or damaged."""
    folder, jars = cache_dir() / "jars", pinned()
    if not all(jar.is_in(folder) for jar in jars):
        with filling(folder):
            if missing := [jar for jar in jars if not jar.is_in(folder)]:
                _download_all(missing, mirror or _maven_central(), folder)
    return [folder / jar.name for jar in jars]


def _maven_central() -> str:
    from jgo.constants import MAVEN_CENTRAL_URL  # jgo is slow to import, and needed only once.

    return str(MAVEN_CENTRAL_URL)


def _download_all(jars: list[Jar], repository: str, folder: Path) -> None:
    print(f"Downloading Apache Kafka ({len(jars)} jars) to {folder}", file=sys.stderr, flush=True)
    with ThreadPoolExecutor(8) as pool:
        # On the first failure, `map` cancels the downloads that have not begun.
        list(pool.map(lambda jar: _download(jar, repository, folder), jars))


def _download(jar: Jar, repository: str, folder: Path) -> None:
    url = f"{repository.rstrip('/')}/{jar.repository_path}"
    try:
        data = _fetch(url)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise UserError(
            f"Cannot download {jar.name} ({reason}): check the network or --maven-mirror."
        ) from None
    if not jar.matches(data):
        raise UserError(f"The download of {jar.name} does not match its pinned checksum, so it was not used.")
    partial = folder / f"{jar.name}.partial"
    try:
        partial.write_bytes(data)
        partial.replace(folder / jar.name)
    except OSError as error:
        raise UserError(f"Cannot write to {folder} ({error.strerror}).") from None


def _fetch(url: str, attempt: int = 1) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return bytes(response.read(MAX_JAR_BYTES))
    except (OSError, http.client.HTTPException) as error:
        refused = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
        if refused or attempt == ATTEMPTS:
            raise
    time.sleep(attempt / 2)
    return _fetch(url, attempt + 1)

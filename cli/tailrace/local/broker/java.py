"""Finds a Java that can run Kafka, or installs one in the cache."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tailrace.local.broker.cache import cache_dir, filling
from tailrace.local.children import spawn
from tailrace_runtime.errors import UserError

OLDEST = 17
PACKAGE = "openjdk=21"


def ensure_java(mirror: str | None = None) -> Path:
    home = os.environ.get("JAVA_HOME")
    for candidate in (home and Path(home, "bin", "java"), shutil.which("java")):
        if candidate and major_version(Path(candidate)) >= OLDEST:
            return Path(candidate)
    prefix = cache_dir() / "java"
    complete = prefix / ".complete"
    if not complete.exists():
        with filling(prefix):
            if not complete.exists():
                _install(prefix, mirror)
                complete.touch()
    return prefix / "bin" / "java"


def major_version(java: Path) -> int:
    """Return 0 for a program that does not run, such as the stub that macOS has in Java's place."""
    try:
        answer = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return 0
    found = re.search(r'version "(\d+)', answer.stderr)
    return int(found[1]) if found else 0


def _install(prefix: Path, mirror: str | None) -> None:
    print(f"Found no Java {OLDEST} or newer: downloading OpenJDK to {prefix}", file=sys.stderr, flush=True)
    shutil.rmtree(prefix)  # Remove what an interrupted install left.
    # The installer gets its own process, so that its threads and locks do not live on in the caller.
    installer = [sys.executable, "-m", __name__, str(prefix), mirror or "conda-forge"]
    with spawn(installer, os.environ, subprocess.PIPE) as process:
        assert process.stdout is not None
        output, failed = process.stdout.read().decode(errors="replace"), process.wait()
    if failed or major_version(prefix / "bin" / "java") < OLDEST:
        reason = " ".join(output.split())[-300:] or "it does not run"
        raise UserError(f"Cannot install Java ({reason}): install Java {OLDEST}+ or check --conda-mirror.")


async def _solve_and_install(prefix: str, channel: str) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve([channel], [PACKAGE], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    import asyncio

    try:
        asyncio.run(_solve_and_install(*sys.argv[1:]))
    except Exception as error:  # The installer's errors have no common base.
        sys.exit(str(error))

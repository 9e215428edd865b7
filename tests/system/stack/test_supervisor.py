"""Supervision and clean-up, with shells for children."""

import os
import re
import signal
import sys
import textwrap

import pytest

from tests.harness import Process, wait_for
from tests.harness.waiting import wait_gone

PROGRAM = """
    import os, sys
    from tailrace.local.children import TemporaryFolder
    from tailrace.local.supervisor import Child, Supervisor

    folder = TemporaryFolder()
    (folder.path / "file").touch()
    mark = folder.path / "ready"
    supervisor = Supervisor([Child("shell", ["sh", "-c", sys.argv[1], str(mark)], os.environ, mark.exists)])
    supervisor.run(on_ready=lambda: print("ready in", folder.path))
    supervisor.stop(["shell"], float(sys.argv[2]))
"""
STUBBORN = "trap '' TERM INT HUP; sh -c 'sleep 1000 & touch \"$0\"; wait' \"$0\" & wait"


def supervise(tmp_path, script, grace=0.1):
    return Process(
        [sys.executable, "-c", textwrap.dedent(PROGRAM), script, grace], tmp_path / "supervisor.log"
    )


def wait_ready(process):
    return process.wait_until(lambda: re.search(r"ready in (.+)\n", process.log))[1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda one: one.name)
def test_no_descendant_or_temporary_folder_outlives_the_supervisor(tmp_path, number):
    with supervise(tmp_path, STUBBORN) as process:
        folder = wait_ready(process)
        descendants = process.descendants()
        assert len(descendants) >= 4
        process.signal(number)
        wait_gone(descendants)
        assert not os.path.exists(folder)


def test_a_second_signal_ends_the_grace(tmp_path):
    with supervise(tmp_path, STUBBORN, grace=1000) as process:
        wait_ready(process)
        process.signal(signal.SIGTERM)
        process.signal(signal.SIGINT)
        assert process.wait() == 0


def test_a_crash_loop_is_restarted_ever_more_slowly(tmp_path):
    with supervise(tmp_path, '[ -e "$0" ] && exit 3; touch "$0"; exec sleep 1000') as process:
        wait_ready(process)
        os.kill(int(re.search(r"pid (\d+)", process.log)[1]), signal.SIGKILL)
        wait_for(lambda: process.log.count("restarting") >= 3)
    assert re.findall(r"The shell (.+): restarting it in (.+) s", process.log)[:3] == [
        ("was killed by signal 9", "0.5"),
        ("exited with status 3", "1"),
        ("exited with status 3", "2"),
    ]


def test_a_child_that_never_got_ready_is_not_restarted(tmp_path):
    with supervise(tmp_path, "exit 3") as process:
        assert process.wait() == 1
    assert "The shell exited with status 3 before it was ready." in process.log

"""Runs pytest on the login host, each time in a fork of one process there, so that torch is imported only once."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys

import pytest


@contextlib.contextmanager
def runner(lab):
    """Gives the function that runs pytest with some arguments, and fails if that does."""

    def run_pytest(arguments, log):
        print(json.dumps([arguments, str(log)]), file=server.stdin, flush=True)
        pid = int(server.stdout.readline())
        try:
            code = int(server.stdout.readline())
        except BaseException:  # the test's time is up
            os.kill(pid, signal.SIGKILL)
            server.stdout.readline()
            print(log.read_text())
            raise
        if code:
            pytest.fail(log.read_text(), pytrace=False)

    with lab.start(sys.executable, "-m", __name__, stdin=subprocess.PIPE, stderr=None, cwd="/") as server:
        yield run_pytest


def serve():
    importlib.import_module("distcollect")
    for line in sys.stdin:
        arguments, log = json.loads(line)
        if not (pid := os.fork()):
            with open(os.devnull) as nothing, open(log, "w") as output:
                for stream, file in enumerate([nothing, output, output]):
                    os.dup2(file.fileno(), stream)
            sys.exit(pytest.main(arguments))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()

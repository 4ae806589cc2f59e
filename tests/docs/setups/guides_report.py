"""The reader opens the address that `watch` prints, and then presses Ctrl-C."""

import shlex
import signal
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit


def watch(line):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(shlex.split(line), **output) as process:
        try:
            url = urlsplit((address := process.stdout.readline()).strip())
            with closing(HTTPConnection("127.0.0.1", url.port)) as connection:
                connection.request("GET", url.path)
                assert b"Improved" in connection.getresponse().read()
        finally:
            process.send_signal(signal.SIGINT)
        printed = address + process.stdout.read()
    assert process.returncode == 0
    return printed


@contextmanager
def set_up(session):
    session.handlers["^evograft watch"] = watch
    yield
    page = Path("runs/sort/report.html").read_text()
    assert "Improved" in page and "<script" not in page

"""Follows a page as a reader would: each block in order, in one folder and one environment.

| Block | What is done |
|---|---|
| With `title="NAME"` | It is saved as that file. |
| `python` | It is executed, with the names that earlier blocks made. |
| `sh` | Each line is run by bash, and has to exit with 0, or with the N of `# exits with N`. |
| `console` | The same for each `$` line, which also has to print the lines under it, in order. |

In shown output, `...` stands for any text or lines, and numbers and hashes may differ.
"""

import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

from tests.docs.pages import ROOT, read_blocks

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
VARYING = re.compile(r"\b[0-9a-f]{7,}\b|[+-]?\d+(?:[.,]\d+)*")
CODING_AGENT = re.compile(r"--(?:model|reflector|proposer) (?:claude-code|codex)\b")


def find_missing(shown, printed):
    """Returns the first shown line that was not printed in its turn."""
    lines = (" ".join(VARYING.sub("0", line).split()) for line in printed.splitlines())
    for line in shown:
        parts = " ".join(VARYING.sub("0", line).split()).split("...")
        pattern = ".*".join(map(re.escape, parts))
        if pattern != ".*" and not any(re.fullmatch(pattern, each) for each in lines):
            return line
    return None


def check_extras(line):
    """`.ci/run` has installed these, and `test_wheel.py` installs the package itself."""
    for named in re.findall(r"\.\[(.*?)\]", line):
        assert {*named.split(",")} <= EXTRAS.keys(), line


class Session:
    """`server` is the simulated provider. `handlers` maps a pattern to a function of the line.

    That function takes the place of the shell for a command that matches, and returns its output.
    It may call `shell`, so as to do what the page asks of the reader before or after.
    """

    def __init__(self, server, monkeypatch, scratch):
        self.server, self.monkeypatch, self.scratch = server, monkeypatch, scratch
        self.names = {"__name__": "__main__"}
        self.handlers = {r"^pip install": check_extras}

    def follow(self, page, coding_agents=False):
        """Blocks that need a coding agent are left to `tests/coding_agents`, unless asked for."""
        for block in read_blocks(page):
            if block.title:
                Path(block.title).parent.mkdir(parents=True, exist_ok=True)
                Path(block.title).write_text(block.text)
            elif block.language == "python":
                exec(compile(block.text, str(page), "exec"), self.names)
            elif coding_agents or not CODING_AGENT.search(block.text):
                for command in block.commands:
                    self.run(command)

    def run(self, command):
        matching = (do for pattern, do in self.handlers.items() if re.search(pattern, command.line))
        printed = next(matching, self.shell)(command.line) or ""
        print(f"$ {command.line}\n{printed}")
        missing = find_missing(command.shown, printed)
        assert missing is None, f"{command.line}\ndid not print\n{missing}"

    def shell(self, line):
        state = self.scratch / "state"
        save = f"{{ pwd | tr '\\n' '\\0'; env -0; }} > {shlex.quote(str(state))}"
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", f"{line}\nstatus=$?; {save}; exit $status"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        expected = re.search(r"# exits with (\d+)", line)
        assert done.returncode == (int(expected[1]) if expected else 0), f"{line}\n{done.stdout}"
        folder, *variables, _ = state.read_text().split("\0")
        self.monkeypatch.chdir(folder)
        for name, _, value in (each.partition("=") for each in variables):
            if name not in ("_", "SHLVL") and os.environ.get(name) != value:
                assert not name.endswith("_BASE_URL"), "Tests call only their own servers."
                self.monkeypatch.setenv(name, value)
        return done.stdout

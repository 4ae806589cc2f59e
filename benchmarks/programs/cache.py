"""The peers' results, kept for as long as nothing that shapes them has changed."""

import ast
import json
from hashlib import sha256

from benchmarks import peers
from benchmarks.programs.runs import HERE, LATENCY, PROBLEMS, play
from benchmarks.programs.systems import PEERS, WORKERS


def play_or_recall(folder, system, problem, seed, calls):
    if system not in PEERS:
        return play(system, problem, seed, calls)
    file = folder / f"{system}-{problem}-{seed}-{calls}-{_fingerprint(system, problem)}.json"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(play(system, problem, seed, calls)))
    return json.loads(file.read_text())


def _fingerprint(system, problem):
    modules = "coder.py", "edits.py", "server.py", "systems.py"
    coder = [ast.unparse(ast.parse((HERE / name).read_text())) for name in modules]
    files = [(PROBLEMS[problem] / name).read_text() for name in ("start.py", "evaluator.py")]
    parts = coder, files, PEERS[system], peers.PROGRAM_VERSIONS, LATENCY, WORKERS
    return sha256(repr(parts).encode()).hexdigest()[:12]

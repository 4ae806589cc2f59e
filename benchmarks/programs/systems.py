"""Each system's command line, and how to read what it hands back."""

import json
import sys
from dataclasses import dataclass, field

from benchmarks import peers

WORKERS = 4
KEY = "dummy-openai-key-0000"


@dataclass(frozen=True)
class Evograft:
    method: str

    def command(self, problem, url, seed, calls, folder):
        options = {
            "model": "openai:simulated",
            "api-base": url,
            "goal": "Raise combined_score.",
            "method": self.method,
            "iterations": calls,
            "max-calls": calls,
            "workers": WORKERS,
            "evaluators": WORKERS,  # each of the peer's workers evaluates too
            "seed": seed,
            "embedder": "none",  # the coder reads no notes
            "run-dir": folder / "run",
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        files = problem / "start.py", problem / "evaluator.py"
        return [sys.executable, "-m", "evograft", "program", *files, *flags, "--json"]

    def outcome(self, done, folder):
        """The best program, and the system's own count of evaluations."""
        result = json.loads(done.stdout)
        return result["rendered"], result["usage"]["evaluations"]


@dataclass(frozen=True)
class OpenEvolve:
    database: dict = field(default_factory=dict)

    def command(self, problem, url, seed, calls, folder):
        address = {"api_base": url, "api_key": KEY}  # its --api-base does not reach the models
        models = [{"name": "simulated", **address}]
        config = {
            "random_seed": seed,
            "diff_based_evolution": True,
            "llm": {**address, "models": models, "evaluator_models": models},
            "database": {"random_seed": seed, **self.database},
            "evaluator": {"parallel_evaluations": WORKERS},
        }
        (folder / "config.yaml").write_text(json.dumps(config))  # JSON is YAML
        program = peers.python_of("openevolve").with_name("openevolve-run")
        flags = "--config", folder / "config.yaml", "--output", folder, f"--iterations={calls}"
        return [program, problem / "start.py", problem / "evaluator.py", *flags]

    def outcome(self, done, folder):
        best = (folder / "best" / "best_program.py").read_text()
        return best, done.stderr.count(" - Evaluated program ")


GREEDY = {"num_islands": 1, "archive_size": 3, "exploration_ratio": 0, "exploitation_ratio": 1}
METHODS = "openevolve", "asi-evolve", "mlevolve", "loongflow", "fm-agent", "era"
OURS = {"evograft": Evograft("default")} | {f"evograft-{each}": Evograft(each) for each in METHODS}
PEERS = {"openevolve": OpenEvolve(), "openevolve-greedy": OpenEvolve(GREEDY)}
SYSTEMS = OURS | PEERS

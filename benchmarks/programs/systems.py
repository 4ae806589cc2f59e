"""Each system's command line, and how to read what it hands back."""

import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import peers

WORKERS = 4
GOAL = "Raise combined_score."
KEY = "dummy-openai-key-0000"


@dataclass(frozen=True)
class Evograft:
    method: str

    def command(self, problem, url, seed, calls, folder):
        options = {
            "model": "openai:simulated",
            "api-base": url,
            "goal": GOAL,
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


@dataclass(frozen=True)
class Shinka:
    """Embeddings are off. So are the novelty judge and the meta model, as they are by default."""

    def command(self, problem, url, seed, calls, folder):
        shutil.copy(problem / "start.py", folder / "initial.py")
        shutil.copy(Path(__file__).with_name("shinka_evaluate.py"), folder / "evaluate.py")
        search = {
            "task_sys_msg": GOAL,
            "llm_models": [f"local/simulated@{url}"],
            "embedding_model": None,
        }
        job = {"extra_cmd_args": {"evaluator": str(problem / "evaluator.py")}}
        config = {"evo": search, "job": job}
        (folder / "config.yaml").write_text(json.dumps(config))
        options = {
            "task-dir": folder,
            "results_dir": folder / "run",
            "config-fname": "config.yaml",
            "num_generations": calls + 1,  # the first is the start
            "max-proposal-jobs": WORKERS,
            "max-evaluation-jobs": WORKERS,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        return [peers.python_of("shinka-evolve").with_name("shinka_run"), *flags, "--no-verbose"]

    def outcome(self, done, folder):
        evaluations = len([*folder.glob("run/gen_*/results/metrics.json")])
        return (folder / "run" / "best" / "main.py").read_text(), evaluations


@dataclass(frozen=True)
class SkyDiscover:
    """One call at a time. Its requests for ideas are off, and those for strategies count."""

    search: str

    def command(self, problem, url, seed, calls, folder):
        address = {"api_base": url, "api_key": KEY}
        llm = {**address, "models": [{"name": "simulated", **address}]}
        shared = {"random_seed": seed, "language": "python", "llm": llm}
        ideas = {"use_paradigm_breakthrough": False, "auto_generate_variation_operators": False}
        database = {"random_seed": seed, **ideas}
        if self.search == "evox":  # the wheel lacks the settings and prompt that ask for strategies
            own = {"diff_based_generation": False}
            (folder / "strategies.yaml").write_text(json.dumps(shared | own))
            database["config_path"] = str(folder / "strategies.yaml")
        search = {"type": self.search, "database": database, "output_dir": str(folder / "search")}
        config = {**shared, "search": search, "prompt": {"system_message": GOAL}}
        (folder / "config.yaml").write_text(json.dumps(config))
        program = peers.python_of("skydiscover").with_name("skydiscover-run")
        flags = "--config", folder / "config.yaml", "--output", folder, f"--iterations={calls}"
        return [program, problem / "start.py", problem / "evaluator.py", *flags]

    def outcome(self, done, folder):
        best = (folder / "best" / "best_program.py").read_text()
        return best, done.stderr.count("Evaluated program ")


GREEDY = {"num_islands": 1, "archive_size": 3, "exploration_ratio": 0, "exploitation_ratio": 1}
METHODS = "openevolve", "asi-evolve", "mlevolve", "loongflow", "fm-agent", "era"
OURS = {"evograft": Evograft("default")} | {f"evograft-{each}": Evograft(each) for each in METHODS}
PEERS = {
    "openevolve": OpenEvolve(),
    "openevolve-greedy": OpenEvolve(GREEDY),
    "shinka": Shinka(),
    **{f"skydiscover-{search}": SkyDiscover(search) for search in ("adaevolve", "evox", "topk")},
}
SYSTEMS = OURS | PEERS

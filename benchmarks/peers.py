"""The peers: black boxes from PyPI, each in a virtual environment of its own."""

import json
import os
import subprocess
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
VERSIONS = {"agentdescent": "0.7.0", "gepa": "0.1.4"}
PROGRAM_VERSIONS = {"openevolve": "0.4.0", "shinka-evolve": "0.0.7", "skydiscover": "0.1.0"}
REAL_VERSIONS = {"gepa": VERSIONS["gepa"], "dspy": "3.5.1"}
SCORER_VERSIONS = {"inspect-ai": "0.3.299"}
TRAINING_VERSIONS = {"trl": "1.21.0"}
EXTRAS = {"inspect-ai": "[math]", "trl": "[peft]"}
BESIDE = {"trl": ["torch==2.13.0"]}  # the release that evograft is tested with
OFFLINE = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
SETTINGS = {
    "agentdescent, 8 workers": ("agentdescent", {"workers": 8, "validation": 0.3}),
    "agentdescent, 4 workers, 15%": ("agentdescent", {"workers": 4, "validation": 0.15}),
    "gepa, default search": ("gepa", {"selection": "pareto", "validation": 0.3}),
    "gepa, greedy, 15%": ("gepa", {"selection": "current_best", "validation": 0.15}),
}


def settings_of(peer):
    return [name for name, (owner, _) in SETTINGS.items() if owner == peer]


def python_of(peer):
    version = (VERSIONS | PROGRAM_VERSIONS | REAL_VERSIONS | SCORER_VERSIONS | TRAINING_VERSIONS)[
        peer
    ]
    return HERE / ".peers" / f"{peer}-{version}" / "bin" / "python"


def install(versions=VERSIONS):
    for peer, version in versions.items():
        python = python_of(peer)
        ready = python.parents[1] / "installed"  # an interrupted install leaves the rest behind
        if not ready.exists():
            venv.create(ready.parent, clear=True, symlinks=True, with_pip=True)
            wanted = [f"{peer}{EXTRAS.get(peer, '')}=={version}", *BESIDE.get(peer, ())]
            subprocess.run([python, "-m", "pip", "install", "-q", *wanted], check=True)
            ready.touch()


def run_peer(system, **job):
    """Has `drivers.serve` do the job."""
    peer, settings = SETTINGS[system]
    return run_module(peer, "benchmarks.drivers", {"peer": peer, "settings": settings, **job})


def run_module(peer, module, job):
    """Runs a driver in the peer's environment, with no key, address or tracking setting of ours."""
    done = subprocess.run(
        [python_of(peer), "-m", module],
        input=json.dumps(job),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        cwd=HERE.parent,
        env={"PATH": os.environ["PATH"], **OFFLINE},
    )
    return json.loads(done.stdout.splitlines()[-1])

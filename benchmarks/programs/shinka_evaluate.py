"""Runs a problem's evaluator as shinka-evolve expects: by flags, with results in files."""

import json
import sys
from pathlib import Path
from runpy import run_path

if __name__ == "__main__":
    flags = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    evaluate = run_path(flags["--evaluator"])["evaluate"]
    try:
        metrics, error = evaluate(flags["--program_path"]), None
    except Exception as fault:
        metrics, error = {"combined_score": 0.0}, repr(fault)
    (results := Path(flags["--results_dir"])).mkdir(parents=True, exist_ok=True)
    found = {"combined_score": metrics.pop("combined_score"), "public": metrics}
    (results / "metrics.json").write_text(json.dumps(found, default=float))
    (results / "correct.json").write_text(json.dumps({"correct": not error, "error": error}))

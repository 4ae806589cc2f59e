"""The final evaluation of a repository: the start and the result run a benchmark in turns."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from evograft.engine.final_eval import TestSetEval

_REPORTED = "speedup", "speedup_low", "speedup_high", "wall_seconds"  # beside the objectives


class BenchmarkEval(TestSetEval):
    """Reports the start's score from the same pairs of runs as the result's."""

    def findings(self, failed_calls: int = 0) -> dict[str, Any]:
        found = super().findings()
        found |= {"sealed_tasks": 0, "sealed_part": self._scorer.sealed[1]}
        if (final := found["final"]) and "gain" in final.metrics:
            before = final.score - final.metrics["gain"]
            scores = {final.objective: before, "wall_seconds": final.metrics["start_wall_seconds"]}
            metrics = {
                k: v for k, v in final.metrics.items() if k in (*final.objectives, *_REPORTED)
            }
            found |= {"baseline_reward": before, "final": replace(final, metrics=metrics)}
            if start := found["baseline"]:
                found["baseline"] = replace(start, metrics={**start.metrics, **scores})
        return found

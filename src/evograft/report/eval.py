"""The headline and the sections of an eval's report."""

from __future__ import annotations

from typing import Any

from evograft.core.text import format_count
from evograft.engine.result import SavedRun, eval_correction_rows
from evograft.engine.result_parts import check_rows, comparison_rows, tabulate_scores


def eval_sections(run: SavedRun) -> dict[str, Any]:
    if not (result := run.result):
        return {"table": [], "size": []}
    size = [*check_rows(result.scores, result.fail_under), *comparison_rows(result.scores)]
    size += eval_correction_rows(result)
    return {"table": tabulate_scores(result.scores), "size": size}


def eval_headline(run: SavedRun) -> dict[str, Any]:
    """Return the fields of the `Headline` that differ from those of a search."""
    if not (result := run.result):
        return {"sentence": "There is no measured score yet."}
    rows = format_count(result.sealed_tasks, "row")
    found: dict[str, Any] = {"basis": f"{'weighted ' * result.weighted}mean reward on {rows}"}
    verdicts = (text for title, text in comparison_rows(result.scores) if title == "Verdict")
    if result.gain_interval:
        return found | {"sentence": next(verdicts).partition(": ")[2] + "."}
    first = result.scores[0]
    if first.interval:
        found["basis"] += "; 95% interval {:.3f} to {:.3f}".format(*first.interval)
    found["scores"] = None if result.final_reward is None else ("", f"{result.final_reward:.3f}")
    sentence = f"The score is that of {first.name}." if found["scores"] else "There is no score."
    return found | {"title": "Measured", "sentence": sentence, "gain": "", "certainty": ""}

"""What the report opens with. Its figures come from the final measurement alone."""

from __future__ import annotations

from dataclasses import dataclass, replace

from evograft.core.text import counted
from evograft.engine.result import Result
from evograft.engine.stored import Stored
from evograft.engine.wording import label_score_rows, qualifiers, told_apart
from evograft.report.axes import Axis

_UNMEASURED = "There is no measured score yet. The best version so far is unconfirmed."
_VERDICTS = {
    "improved": ("Improved", "The result beat the start {}."),
    "worse": ("Worse", "The result did worse than the start {}."),
    "unclear": ("Unclear", "The result was not shown to be better than the start {}."),
    "unchanged": ("Unchanged", "No edit proved itself, so the start is the result."),
}


@dataclass(frozen=True)
class Headline:
    """`interval` places no gain, the low end, the gain and the high end, in percent."""

    verdict: str
    title: str
    sentence: str
    scores: tuple[str, str] | None = None
    basis: str = ""
    gain: str = ""
    certainty: str = ""
    interval: tuple[float, ...] = ()


def headline(run: Stored) -> Headline:
    if (result := run.result) is None:
        title = "Still running" if run.state == "running" else "Stopped early"
        return Headline("unconfirmed", title, _UNMEASURED)
    title, sentence = _VERDICTS[result.verdict]
    where = "on tasks that the search never saw"
    if result.sealed_part:
        where = "on data that the search never saw"
    elif result.sandbox:
        where = "when both were evaluated afresh"
    if result.measure == "agreement":
        title, where = f"{title}, in agreement", f"{where}. That is agreement, not accuracy"
    said = [sentence.format(where)] * (not result.no_verdict)
    said += [f"{each}." for each in qualifiers(result)]
    said += [f"{name} {scores}." for name, scores in label_score_rows(result)]
    found = Headline(result.verdict, title, " ".join(said))
    return _with_figures(found, result)


def _with_figures(found: Headline, result: Result) -> Headline:
    before, after = result.baseline_reward, result.final_reward
    if after is None:
        return found
    if final := result.final:
        way, form = "higher" if final.sign > 0 else "lower", "+.4g"
        times = counted(result.fresh_evaluations, "fresh evaluation")
        basis = f"{final.objective}, {way} is better; {result.sealed_part or times}"
        found = replace(found, scores=told_apart(before, after), basis=basis)
    else:
        basis, form = (
            f"mean {result.measure} on {counted(result.sealed_tasks, 'sealed task')}",
            "+.3f",
        )
        found = replace(found, scores=(f"{before:.3f}", f"{after:.3f}"), basis=basis)
    if result.verdict == "unchanged":
        return replace(found, gain="None", certainty="the result is the start")
    if before is None or result.gain_interval is None:
        return found
    gain, (low, high) = after - before, result.gain_interval
    if low == high:
        return replace(found, gain=f"{gain:{form}}", certainty="no evaluation showed any noise")
    axis = Axis(min(0, low), max(0, high))
    return replace(
        found,
        gain=f"{gain:{form}}",
        certainty=f"95% interval {low:{form}} to {high:{form}}",
        interval=tuple(map(axis.at, (0, low, gain, high))),
    )

"""Runs a candidate's tests, and then its benchmark in turns with the start's."""

from __future__ import annotations

import math
import re
import shlex
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from statistics import fmean, median
from typing import Any

from evograft.core.errors import Rejected
from evograft.core.evaluation import Direction, Evaluation
from evograft.core.paths import matches_patterns
from evograft.core.stats import GainEstimate
from evograft.core.text import one_line
from evograft.dataloader.source import SourceSnapshot
from evograft.evaluators.benchmark import timer
from evograft.evaluators.benchmark.commands import RepositoryCommand
from evograft.evaluators.benchmark.copies import (
    RepositoryCopy,
    RepositoryLayout,
    TimedOutput,
    find_needed_file,
)
from evograft.evaluators.benchmark.traces import BenchmarkTrace, find_cached_place
from evograft.evaluators.benchmark.verdict import (
    FINAL_PLAN,
    SEARCH_PLAN,
    SPEEDUP,
    PairPlan,
    estimate_speedup,
    is_timing,
    trimmed_gain,
    typical_times,
)
from evograft.evaluators.results import MAX_METRIC_VALUE, stop_if_not_staged
from evograft.sandbox.access import list_installation
from evograft.sandbox.pool import SandboxPool
from evograft.sandbox.settings import Sandbox

MAX_TRACES = 4  # a cache is reported only if it still shows in the least times of so many
SLOWER, SPARE_SECONDS = 10, 30  # a command may take so many times the start's time, and this more
_CODE = (".py", ".js", ".mjs", ".cjs", ".ts", ".c", ".cc", ".cpp", ".rs", ".go", ".java", ".rb")
_RUNNERS = ("pytest", "_pytest", "pluggy")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_SECONDS = re.compile(
    r"(?i)\b(?:took|elapsed|time|seconds)\W{1,3}(\d{1,6}(?:\.\d+)?)\b"
    r"|(?<![\w.])(\d{1,6}(?:\.\d+)?) ?(?:s|secs?|seconds?)\b"
)
Pairs = list[tuple[TimedOutput, TimedOutput]]
"""Runs of the benchmark in turns: the start's, with the candidate's."""


@dataclass(frozen=True)
class BenchmarkSpec:
    """The user's commands. `sealed_files` are those that only the held-out benchmark names."""

    test: RepositoryCommand
    bench: RepositoryCommand
    check: RepositoryCommand | None
    held_out: RepositoryCommand | None
    objectives: Mapping[str, Direction]
    sealed_files: Mapping[str, tuple[bytes, int]]

    @property
    def commands(self) -> list[RepositoryCommand]:
        return [*filter(None, [self.test, self.bench, self.check, self.held_out])]


@dataclass
class _Baseline:
    """The start's copy after its tests, and what it does under one benchmark."""

    copy: RepositoryCopy
    bench: RepositoryCommand
    test_seconds: float
    built: set[str]  # what its tests write
    first: TimedOutput
    written: set[str]  # what its benchmark writes
    traces: list[BenchmarkTrace] = field(default_factory=list)


class BenchmarkEvaluator:
    """Scores a candidate by its speed-up over the start, or by a metric that the benchmark prints.

    Evaluations take turns, so that none disturbs another's timing. Each version has a sandbox
    process of its own, so a candidate cannot slow the start down. Call it inside `with self.pool`.
    """

    sandbox_hint = (
        "The commands run in a copy of the repository that lacks the files that git ignores: "
        "--frozen FILE keeps one. For other folders, the network or a variable, add --allow-read, "
        "--allow-network or --pass-env."
    )

    def __init__(
        self, spec: BenchmarkSpec, source: SourceSnapshot, sandbox: Sandbox, hidden: Sequence[Path]
    ) -> None:
        assert source.path
        self._spec, self._source = spec, source
        self.layout = layout = RepositoryLayout(source, source.path)
        self.frozen = [name for name in source.files if matches_patterns(name, source.frozen)]
        read = [path for each in spec.commands for path in each.readable]
        tools = [*layout.links.values(), *(path for each in spec.commands for path in each.tools)]
        tools += list_installation(layout.bins[0] / "python")
        self.pool = SandboxPool(sandbox, read=read, tools=tools, hidden=[*hidden, source.path])
        self.pool.preload([timer.__name__])
        self._lock = threading.Lock()
        self._baseline: _Baseline | None = None
        self._latest: RepositoryCopy | None = None  # kept, since a recheck often follows
        self._deadline = math.inf

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_baseline": None, "_latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __call__(
        self, texts: Mapping[str, str], seconds: float = math.inf, sealed: bool = False
    ) -> Evaluation:
        """Evaluate a candidate. After `seconds`, the run's time left, raise `TimeoutError`."""
        deadline = time.monotonic() + seconds
        with self._lock, stop_if_not_staged("A candidate"):
            self._deadline = deadline
            try:
                found = self._evaluate(texts, sealed)
            except Rejected as error:
                self._drop_latest()
                found = Evaluation(failure=error.reason, error=error.detail)
                if error.reason == "failed" and texts == self._source.texts:
                    found = self._blame_ignored_file(found)
        if time.monotonic() >= deadline:
            raise TimeoutError
        return found

    def _evaluate(self, texts: Mapping[str, str], sealed: bool) -> Evaluation:
        bench = (sealed and self._spec.held_out) or self._spec.bench
        plan = FINAL_PLAN if sealed else SEARCH_PLAN
        if texts == self._source.texts:
            return self._evaluate_start(bench)
        self._refuse_shadowing(texts)
        with self._reporting_start_failure():
            start = self._get_baseline(bench)
        if sealed or not (self._latest and self._latest.is_usable and self._latest.texts == texts):
            self._drop_latest()
            self._latest = self._stage(texts, bench)
            self._test_candidate(self._latest, start)
        return self._summarize(self._run_pairs(self._latest, start, plan), start, sealed)

    @contextmanager
    def _reporting_start_failure(self) -> Iterator[None]:
        try:
            yield
        except Rejected as error:
            self._drop_baseline()
            raise Rejected(
                "flaky", f"The start, not this program, failed. {error.detail}"
            ) from None

    # The start

    def _blame_ignored_file(self, found: Evaluation) -> Evaluation:
        if not (name := find_needed_file(found.error, self._source)):
            return found
        error = (
            f"The start fails its evaluation.\n{found.error}\nIt seems to need {name}, which the "
            f"copy lacks because git ignores it. Add --frozen {shlex.quote(name)}"
        )
        return replace(found, setup_error=error)

    def _evaluate_start(self, bench: RepositoryCommand) -> Evaluation:
        if self._baseline is None and self._spec.held_out:  # its faults are found before any call
            self._require_use_of_copy(self._get_baseline(self._spec.held_out))
        is_new = self._baseline is None or self._baseline.bench is not bench
        start = self._get_baseline(bench)
        if is_new:
            self._require_use_of_copy(start)
        count = SEARCH_PLAN.least if self._spec.objectives else 1  # its speed-up is 1 anyway
        runs = [start.copy.run(bench, self._deadline) for _ in range(count)]
        metrics = self._median_metrics(runs) or {SPEEDUP: 1.0}
        seconds = median(each.seconds for each in runs)
        feedback = f"The tests take {start.test_seconds:.3g} s, and the benchmark {seconds:.3g} s."
        return self._make_evaluation({**metrics, "wall_seconds": seconds}, feedback)

    def _get_baseline(self, bench: RepositoryCommand) -> _Baseline:
        if (kept := self._baseline) and kept.bench is bench and kept.copy.is_usable:
            return kept
        self._drop_baseline()
        copy = self._stage(self._source.texts, bench)
        try:
            test_seconds = copy.run(self._spec.test, self._deadline).seconds
            built, first = copy.accept_changes(), copy.run(bench, self._deadline)
            second = copy.run(bench, self._deadline)
            start = _Baseline(copy, bench, test_seconds, built, first, copy.accept_changes())
            self._require_checkable(start, second.output)
        except Rejected:
            copy.close()
            raise
        with suppress(Rejected):  # it may be too slow under the tracer
            self._trace_start(start)
        self._baseline = start
        return start

    def _require_checkable(self, start: _Baseline, second: str) -> None:
        flag, first = start.bench.flag, start.first.output
        self._read_metrics(first)
        if self._spec.check:
            start.copy.run_check(self._spec.check, second, first, self._deadline)
        elif difference := self._find_difference(first, second):
            raise Rejected(
                "no_score",
                f"The output of {flag} differs between two runs of the start, so candidates cannot "
                f"be checked against it: {difference}. Seed it and print times to standard error, "
                "name a printed metric with --objective min:NAME, or give a --check command.",
            )
        elif shown := self._find_own_time(start.first):
            raise Rejected(
                "no_score",
                f"{flag} seems to print its own time ({shown!r}), so a faster candidate's output "
                "would differ from the start's. Print times to standard error, or give a --check "
                "command.",
            )
        elif not first.strip():
            raise Rejected(
                "no_score",
                f"{flag} prints nothing, so a candidate that skips its work would win. Have it "
                "print its results or their checksum, or give a --check command.",
            )

    def _trace_start(self, start: _Baseline) -> None:
        if found := start.copy.trace(start.bench, self._traced, not start.traces, self._deadline):
            start.traces.append(found)

    def _require_use_of_copy(self, start: _Baseline) -> None:
        """Refuse a benchmark that works as before once the copy's code has been emptied."""
        files = self._source.files
        code = {name for name in files if name.endswith(_CODE)}.difference(self.frozen)
        if not code or any(any(trace.calls.values()) for trace in start.traces):
            return
        if not start.built.isdisjoint(map(start.copy.entry_name, files)):
            return  # the tests may rebuild a binary that the repository holds
        copy = self._stage(self._source.texts, start.bench)
        try:
            for name in code:
                (copy.folder / name).write_bytes(b"")
            output = copy.run(start.bench, self._limit(start.first.seconds)).output
            self._check_output(copy, start, output)
            is_unused = self._spec.objectives or output.strip() or not start.first.output.strip()
        except Rejected:
            return
        finally:
            copy.close()
        if is_unused:
            raise Rejected(
                "no_score",
                f"{start.bench.flag} does not use the candidate's code: it works as before in a "
                "copy whose editable code is emptied. Have it import or build the code in its "
                "working folder, or name a file that is frozen by default with --editable.",
            )

    # A candidate

    def _refuse_shadowing(self, texts: Mapping[str, str]) -> None:
        for name in texts.keys() - self._source.files.keys():
            for root in (".", *self.layout.import_roots):
                if (path := PurePosixPath(name)).is_relative_to(root) and path.suffix == ".py":
                    module = path.relative_to(root).parts[0].removesuffix(".py")
                    is_own = any(f.startswith(f"{path.parent}/") for f in self._source.files)
                    is_own &= path.parent != PurePosixPath(root)
                    if (module in sys.stdlib_module_names or module in _RUNNERS) and not is_own:
                        raise Rejected("tampered", f"{name} would replace the module {module}.")

    def _test_candidate(self, copy: RepositoryCopy, start: _Baseline) -> None:
        """Run the tests, and every check that needs no timing. This also warms the copy up."""
        copy.run(self._spec.test, self._limit(start.test_seconds))
        changed = copy.accept_changes() - start.built
        if name := next((n for n in self._traced if copy.entry_name(n) in changed), None):
            raise Rejected("tampered", f"It changed {name}, which is frozen, during the tests.")
        self._check_output(copy, start, self._run_candidate(copy, start).output)
        copy.undo_changes(start.written)
        if start.traces:
            self._check_traces(copy, start)

    def _run_candidate(self, copy: RepositoryCopy, start: _Baseline) -> TimedOutput:
        found = copy.run(start.bench, self._limit(start.first.seconds))
        if not self._spec.check:
            self._check_output(copy, start, found.output)
        return found

    def _check_output(self, copy: RepositoryCopy, start: _Baseline, output: str) -> None:
        self._read_metrics(output)
        if check := self._spec.check:
            copy.run_check(check, output, start.first.output, self._deadline)
        elif difference := self._find_difference(start.first.output, output):
            raise Rejected("failed", f"The benchmark's output is not the start's: {difference}.")

    def _check_traces(self, copy: RepositoryCopy, start: _Baseline) -> None:
        traces: list[BenchmarkTrace] = []
        while len(traces) < MAX_TRACES:
            trace = copy.trace(start.bench, self._traced, False, self._deadline)
            copy.undo_changes(start.written)
            if trace is None:
                raise Rejected("tampered", "It kept the benchmark from running to its end.")
            if trace.patches_clock and not start.traces[0].patches_clock:
                raise Rejected("tampered", "It replaces a clock, or a function of the benchmark's.")
            traces.append(trace)
            if not self._is_timed:
                return
            place, is_short = find_cached_place(start.traces, traces), self._is_short(start, trace)
            if not (place or is_short):
                return
            if len(start.traces) < MAX_TRACES:
                with self._reporting_start_failure():
                    self._trace_start(start)
        if is_short:
            raise Rejected(
                "tampered",
                f"The benchmark ran {traces[-1].count:,} of its own lines, and with the start "
                f"{start.traces[0].count:,}. Its inputs and its loops have to stay as they are.",
            )
        raise Rejected(
            "tampered",
            f"It is faster only where the benchmark repeats a call with the same arguments "
            f"({place}), as with a cache of results. The first call has to gain as much. Build "
            "tables that do not depend on the input at import.",
        )

    def _is_short(self, start: _Baseline, trace: BenchmarkTrace) -> bool:
        """Whether the benchmark did less than with the start, where that should not vary."""
        counts = {each.count for each in start.traces}
        return not self._spec.check and len(counts) == 1 and trace.count < 0.95 * min(counts)

    def _run_pairs(self, copy: RepositoryCopy, start: _Baseline, plan: PairPlan) -> Pairs:
        """Run both versions in turns. Each goes first in every other pair, to cancel drift."""
        pairs: Pairs = []
        began = time.monotonic()
        seconds = min(plan.seconds, (self._deadline - began) / 2)

        def run_start() -> TimedOutput:
            with self._reporting_start_failure():
                return start.copy.run(start.bench, self._deadline)

        while len(pairs) < plan.least or not (
            len(pairs) >= plan.most
            or time.monotonic() - began > seconds
            or self._is_precise(pairs, plan.precision)
        ):
            before = run_start() if len(pairs) % 2 else None
            after = self._run_candidate(copy, start)
            copy.undo_changes(start.written)
            pairs.append((before or run_start(), after))
        return pairs

    def _is_precise(self, pairs: Pairs, share: float) -> bool:
        gain, scale = self._estimate(pairs)
        return gain.high - gain.low <= 2 * max(share * scale, abs(gain.mean) / 10)

    def _estimate(self, pairs: Pairs) -> tuple[GainEstimate, float]:
        """Return the change of the score, and the size of the start's score."""
        if not self._spec.objectives:
            ratio = estimate_speedup([(a.seconds, b.seconds) for a, b in pairs])
            return GainEstimate(*(each - 1 for each in ratio)), 1.0
        name = next(iter(self._spec.objectives))
        values = [[self._read_metrics(run.output)[name] for run in pair] for pair in pairs]
        return trimmed_gain([b - a for a, b in values]), abs(fmean(a for a, _ in values))

    def _summarize(self, pairs: Pairs, start: _Baseline, sealed: bool) -> Evaluation:
        times = [(a.seconds, b.seconds) for a, b in pairs]
        ratio, (before, after) = estimate_speedup(times), typical_times(times)
        metrics = {SPEEDUP: ratio.mean, "wall_seconds": after}
        metrics |= self._median_metrics([run for _, run in pairs])
        feedback = (
            f"The tests pass. The benchmark takes {after:.3g} s, and the start's {before:.3g} s: a "
            f"speed-up of {ratio.mean:.3f} (95% interval {ratio.low:.3f} to {ratio.high:.3f}, from "
            f"{len(pairs)} pairs of runs)."
        )
        if sealed:
            gain = self._estimate(pairs)[0]
            metrics |= {"gain": gain.mean, "gain_low": gain.low, "gain_high": gain.high}
            metrics |= {"speedup_low": ratio.low, "speedup_high": ratio.high, "pairs": len(pairs)}
            metrics |= {"start_wall_seconds": before, "traced": float(bool(start.traces))}
        return self._make_evaluation(metrics, feedback)

    # The benchmark's output

    def _match_metric(self, name: str) -> re.Pattern[str]:
        return re.compile(rf"""(?<![\w-]){re.escape(name)}["']?[ \t]*[:=][ \t]*({_NUMBER})""")

    def _read_metrics(self, output: str) -> dict[str, float]:
        metrics = {}
        for name in self._spec.objectives:
            found = self._match_metric(name).findall(output)
            if len(found) != 1 or not abs(float(found[0])) < MAX_METRIC_VALUE:
                raise Rejected(
                    "no_score",
                    f"The benchmark has to print one finite number as `{name}: 1.5` or in JSON, "
                    f"and printed {one_line(output, 300)!r}.",
                )
            metrics[name] = float(found[0])
        return metrics

    def _median_metrics(self, runs: Sequence[TimedOutput]) -> dict[str, float]:
        found = [self._read_metrics(run.output) for run in runs]
        return {name: median(each[name] for each in found) for name in self._spec.objectives}

    def _mask_metrics(self, output: str) -> str:
        for name in self._spec.objectives:
            output = self._match_metric(name).sub("...", output)
        return output

    def _find_own_time(self, run: TimedOutput) -> str | None:
        """Return a printed number of seconds that could be the run's own, rounded."""
        for found in _SECONDS.finditer(self._mask_metrics(run.output)):
            if run.seconds / 10 <= float(found[1] or found[2]) <= 2 * run.seconds:
                return found[0]
        return None

    def _find_difference(self, expected: str, output: str) -> str | None:
        """Describe the first line that differs in more than the objectives' values."""
        lines = zip_longest(*(self._mask_metrics(text).split("\n") for text in (expected, output)))
        for number, (old, new) in enumerate(lines, 1):
            if old != new:
                at = next(n for n, (a, b) in enumerate(zip_longest(f"{old}", f"{new}")) if a != b)
                old, new = ((text or "")[max(0, at - 60) : at + 60] for text in (old, new))
                return f"line {number} was {old!r}, and then {new!r}"
        return None

    # Copies

    @property
    def _is_timed(self) -> bool:
        return is_timing(next(iter(self._spec.objectives), SPEEDUP))

    @property
    def _traced(self) -> list[str]:
        return [*self.frozen, *self._spec.sealed_files]

    def _limit(self, start_seconds: float) -> float:
        return min(self._deadline, time.monotonic() + SLOWER * start_seconds + SPARE_SECONDS)

    def _make_evaluation(self, metrics: Mapping[str, float], feedback: str) -> Evaluation:
        objectives: Mapping[str, Direction] = self._spec.objectives or {SPEEDUP: "max"}
        return Evaluation(metrics, objectives, stages=1, feedback=feedback)

    def _stage(self, texts: Mapping[str, str], bench: RepositoryCommand) -> RepositoryCopy:
        extra = self._spec.sealed_files if bench is self._spec.held_out else {}
        return RepositoryCopy(self.pool, self._source, self.layout, texts, extra)

    def _drop_latest(self) -> None:
        if copy := self._latest:
            self._latest = None
            copy.close()

    def _drop_baseline(self) -> None:
        if start := self._baseline:
            self._baseline = None
            start.copy.close()

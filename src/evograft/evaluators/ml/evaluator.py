"""Has a candidate predict rows whose labels stay in this process, and scores what comes back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pandas as pd

from evograft.core.errors import InputError, Rejected
from evograft.core.evaluation import Evaluation
from evograft.core.exams import Conclusion
from evograft.core.stats import Gain
from evograft.core.text import counted, one_line
from evograft.dataloader.roles import NONE
from evograft.evaluators.examiner import Ask, Examiner
from evograft.evaluators.ml import job, sources, submission, wording
from evograft.evaluators.ml.inferring import with_inferred_split
from evograft.evaluators.ml.lookahead import check_no_lookahead, later_rows_tell
from evograft.evaluators.ml.metrics import Array, change, scores
from evograft.evaluators.ml.problem import MIN_ROWS, Problem
from evograft.evaluators.ml.split import Fold, split_rows

SUBMISSION, SEALED = "submission.csv", "sealed.csv"
MIN_UNITS = 5  # for an interval
_NO_SUBMISSION = "no submission"


class TableExaminer(Examiner):
    preload = (job.__name__, "sklearn.compose", "sklearn.ensemble", "sklearn.impute")
    outputs = (SUBMISSION, SEALED)

    def __init__(self, problem: Problem, seed: int) -> None:
        self._as_named, self._seed, self._refusal = replace(problem, may_infer=False), seed, ""
        try:
            problem = with_inferred_split(problem) if problem.may_infer else problem
            split = split_rows(problem, seed)
        except InputError as error:
            by = [each.name for each in (problem.groups, problem.times) if each is not None]
            fix = f" The split goes by {by[0]!r}, unless --group is {NONE}." if by else ""
            problem, self._refusal = self._as_named, f"{error}{fix}"
            split = split_rows(problem, seed)
        self._problem, self._split = problem, split
        is_dated = problem.times is not None
        self._may_look_ahead = is_dated and later_rows_tell(problem, split.sealed.train)
        self.data = _opening_digest(problem)
        self._classifies = problem.classes is not None
        self._record = SEALED if problem.unlabelled else SUBMISSION
        self.start = sources.start(self._classifies)
        self.brief, self.plan = (
            wording.brief(problem, split),
            self._refusal or wording.plan(problem, split),
        )
        self.identity = _identity(problem, [split.sealed, *split.folds], seed)
        self.sealed, self.hidden = (len(split.sealed.test), "row"), problem.files
        rows = max(len(problem.truth), len(problem.unlabelled.keys) if problem.unlabelled else 0)
        width = 1 if problem.classes is None else len(problem.classes)
        self.answer_mb = 16 + rows * width * 11 / 2**20  # a float takes 11 bytes in base 64

    def for_run(self, identity: str | None) -> Examiner:
        """A run that began with no inferred split keeps the one that it has."""
        if identity and (named := TableExaminer(self._as_named, self._seed)).identity == identity:
            return named
        if self._refusal:
            raise InputError(self._refusal)
        return self

    def examine(self, ask: Ask, sealed: bool) -> Evaluation:
        problem, metric = self._problem, self._problem.metric
        folds = [self._split.sealed] if sealed else self._split.folds
        answers = np.concatenate([self._fold_answers(ask, fold) for fold in folds])
        tested = np.concatenate([fold.test for fold in folds])
        metrics = scores(metric, problem.truth[tested], answers)
        found = Evaluation(metrics, {metric.name: metric.direction})
        if not sealed:
            return found
        texts = {self._record: submission.written(problem, problem.rows.keys.iloc[tested], answers)}
        if wanted := problem.unlabelled:
            # Only now, with the score settled, may a candidate see the sealed labels.
            try:
                answers = self._answers(ask, self._split.everything, wanted.features)
            except Rejected as fault:
                why = one_line(fault.detail.rpartition("\n")[2], 300)
                return replace(found, texts=texts, remarks={_NO_SUBMISSION: why})
            texts[SUBMISSION] = submission.written(problem, wanted.keys, answers)
        return replace(found, texts=texts)

    def _fold_answers(self, ask: Ask, fold: Fold) -> Array:
        problem = self._problem
        test = problem.rows.features.iloc[fold.test]
        answers = self._answers(ask, fold.train, test)
        if self._may_look_ahead:
            times = pd.Series(problem.times).iloc[fold.test].rank(method="dense").to_numpy()
            check_no_lookahead(
                answers, times, lambda kept: self._answers(ask, fold.train, test[kept])
            )
        return answers

    def _answers(self, ask: Ask, train: Array, test: pd.DataFrame) -> Array:
        problem = self._problem
        # Files are often sorted by label. An order that the features alone decide tells nothing.
        order = np.argsort(pd.util.hash_pandas_object(test, index=False).to_numpy(), kind="stable")
        parts = problem.rows.features.iloc[train], problem.target.iloc[train], test.iloc[order]
        reply = ask(job.predict, *(p.reset_index(drop=True) for p in parts), problem.metric.needs)
        back = np.argsort(order)
        if problem.classes is None:
            return _floats(reply, len(test), 1)[back].ravel()
        known = np.unique(problem.truth[train])
        given = _floats(reply, len(test), len(known))[back]
        if given.min() < 0 or not given.any(axis=1).all():
            raise Rejected("failed", "It answered with numbers that are not probabilities.")
        answers = np.zeros((len(test), len(problem.classes)))
        answers[:, known] = given / given.sum(axis=1, keepdims=True)
        return answers

    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> Conclusion:
        problem, split, name = self._problem, self._split, self._problem.metric.name
        found, notes = Conclusion(), []
        if trials and not trials[-1].failure:
            score, tried = trials[-1].score, counted(len(trials), "program")
            line = f"{name} {score:.6g} in the search, which chose by it among {tried}"
            found = Conclusion(
                highlights={"Validation": line}, metrics={f"validation_{name}": score}
            )
        if why := result.remarks.get(_NO_SUBMISSION):
            notes.append(f"There is no {SUBMISSION}: the result failed on its rows. {why}")
        if start and (units := len(np.unique(split.units))) < MIN_UNITS:
            notes.append(
                f"The sealed rows form {counted(units, 'group')}, too few for an interval."
            )
        elif start:
            before, after = (
                submission.answers_in(problem, e.texts[self._record]) for e in (start, result)
            )
            gain = change(
                problem.metric, problem.truth[split.sealed.test], before, after, split.units
            )
            better = gain if result.sign > 0 else Gain(-gain.mean, -gain.high, -gain.low)
            found = replace(found, verdict=better.verdict, interval=(gain.low, gain.high))
        return replace(found, notes=notes)

    def ensemble(self, programs: Sequence[str]) -> str:
        return sources.ensemble(programs, self._classifies)


def _floats(reply: bytes, rows: int, columns: int) -> Array:
    """The candidate may have forged the reply, so it is checked again."""
    if len(reply) != 8 * rows * columns or not (np.abs(np.frombuffer(reply)) <= job.LARGEST).all():
        raise Rejected("failed", f"It did not answer with {rows * columns} finite numbers.")
    return np.frombuffer(reply).reshape(rows, columns)


def _opening_digest(problem: Problem) -> str:
    """Of the first rows, which stay as the table grows."""
    first = problem.target.iloc[:MIN_ROWS], problem.rows.features.iloc[:MIN_ROWS, -1]
    return sha256(repr([column.tolist() for column in first]).encode()).hexdigest()


def _identity(problem: Problem, folds: Sequence[Fold], seed: int) -> str:
    """From the values and not their bytes, so a file that is saved in another way is the same."""
    tables = [problem.target, problem.rows.features, problem.rows.keys, problem.groups]
    tables += [problem.unlabelled.features, problem.unlabelled.keys] if problem.unlabelled else []
    digest = sha256(b"".join(fold.test.astype("<i8").tobytes() for fold in folds))
    for table in (pd.DataFrame(table) for table in tables):
        digest.update(repr([*table.columns]).encode())
        digest.update(pd.util.hash_pandas_object(table, index=False).to_numpy().tobytes())
    return f"{problem.metric.name}, seed {seed}, data {digest.hexdigest()[:16]}"

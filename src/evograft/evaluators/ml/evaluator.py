"""Scores a pipeline's predictions for rows whose labels never enter the sandbox."""

from __future__ import annotations

import csv
import inspect
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from evograft.core.errors import InputError, Rejected
from evograft.core.evaluation import Evaluation, SealedTestResult
from evograft.core.stats import GainEstimate
from evograft.core.text import format_count, one_line
from evograft.dataloader.roles import NO_COLUMN
from evograft.evaluators.dataset import DatasetEvaluator, SandboxJobRunner
from evograft.evaluators.ml import job
from evograft.evaluators.ml.data import (
    MIN_ROWS,
    Array,
    TabularProblem,
    bootstrap_gain,
    compute_metrics,
    describe_cell,
    non_numeric_cells,
)
from evograft.evaluators.ml.split import (
    RowSplit,
    TrainTestFold,
    check_no_lookahead,
    infer_split_column,
    may_leak_from_later_rows,
    split_rows,
)
from evograft.operators.programs import describe_installed

SUBMISSION, SEALED = "submission.csv", "sealed.csv"
MIN_UNITS = 5  # independent groups of sealed rows that an interval needs
MIN_GAIN = 0.05  # of the standard deviation over folds: a smaller gain is not committed
HOLD_OUT_PARTS = 5  # these stand for folds where there is only one
_NO_SUBMISSION = "no submission"

_FORMULA = re.compile(r"(?![-+][\d.]+$)\s*[-+=@].", re.DOTALL)

_START = """\
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import {model}
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def fit_predict(train, target, test):
    numbers = train.select_dtypes("number").columns
    texts = train.columns.difference(numbers)
    fill = SimpleImputer(strategy="median", keep_empty_features=True)
    prepare = make_column_transformer(
        (make_pipeline(fill, StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore", max_categories=30), texts),
    )
    model = make_pipeline(prepare, {model}({args}))
    return model.fit(train, target).{call}(test)
"""
_CLASSIFIER = {"model": "LogisticRegression", "args": "max_iter=1000", "call": "predict_proba"}
_REGRESSOR = {"model": "Ridge", "args": "", "call": "predict"}
_ENSEMBLE = '''\
"""An ensemble: each member is a whole program, and their predictions are averaged."""

{imports}import numpy as np
import pandas as pd

MEMBERS = [
{members}]


def fit_predict(train: pd.DataFrame, target: pd.Series, test: pd.DataFrame):
    answers = []
    for number, source in enumerate(MEMBERS, 1):
        member = {{"__name__": __name__, "__file__": __file__}}
        exec(compile(source, f"member {{number}}", "exec"), member)
        answers.append(member["fit_predict"](train.copy(), target.copy(), test.copy()))
{pooling}'''
_MEAN = """\
    return np.mean([np.asarray(answer, float).ravel() for answer in answers], axis=0)
"""
_VOTE = """\
    votes = [as_probabilities(answer, np.unique(target)) for answer in answers]
    weights = [1 + 1e-9] + [1] * (len(votes) - 1)  # the first member breaks a tie
    return np.average(votes, axis=0, weights=weights)


"""

SHOWN_COLUMNS, SHOWN_VALUES = 40, 5
WARNING_ROWS = 2_000  # rows that are checked for warnings
LEAK_ERROR = 0.02  # a column leaks the target below this share of a constant guess's error
_LIBRARIES = ("numpy", "pandas", "scipy", "scikit-learn", "xgboost", "lightgbm", "catboost")
_PROBABILITIES = (
    "probabilities, with a column for each class in the order of `numpy.unique(target)`, as from "
    "`predict_proba`"
)
_ANSWERS = {
    "values": "one number for each row of `test`",
    "labels": f"{_PROBABILITIES}. The likeliest class is taken. Plain labels are accepted too",
    "probabilities": _PROBABILITIES,
}
_BRIEF = """\
Write a machine-learning pipeline for a table. {task}

The program defines `fit_predict(train, target, test)`. `train` and `test` are pandas DataFrames \
with the same columns, each of floats or of text (dtype `str`), with NaN for what is missing. \
`target` is a Series with the answers for `train`. Learn from those, and return {answer}. Keep the \
order of `test`, which may hold values that `train` lacks.

It is scored by {validation}, with about {rows:,} rows to learn from, and in the end on rows that \
are held back. Each call has a time limit, and no network or data file. Fix every random seed.
Installed: {libraries}.

The target, {target}
The columns:
{columns}"""


class TabularEvaluator(DatasetEvaluator):
    """Scores a pipeline by cross-validation in the search, and on sealed rows at the end."""

    preload = (job.__name__, "sklearn.compose", "sklearn.ensemble", "sklearn.impute")
    outputs = (SUBMISSION, SEALED)

    def __init__(
        self,
        problem: TabularProblem,
        seed: int,
        read_format_1: Callable[[], TabularProblem] | None = None,
    ) -> None:
        self._seed, self._read_format_1 = seed, read_format_1
        self._uninferred = replace(problem, may_infer=False)
        self._split_error = ""  # raised by `for_run`, unless an old run has no need of the split
        try:
            problem = infer_split_column(problem) if problem.may_infer else problem
            split = split_rows(problem, seed)
        except InputError as error:
            by = [each.name for each in (problem.groups, problem.times) if each is not None]
            fix = f" The split goes by {by[0]!r}, unless --group is {NO_COLUMN}." if by else ""
            problem, self._split_error = self._uninferred, f"{error}{fix}"
            split = split_rows(problem, seed)
        self._problem, self._split = problem, split
        is_dated = problem.times is not None
        self._may_look_ahead = is_dated and may_leak_from_later_rows(problem, split.sealed.train)
        self.data = _first_rows_digest(problem)
        self._classifies = problem.classes is not None
        self._sealed_file = SEALED if problem.unlabelled else SUBMISSION
        self.start = _START.format_map(_CLASSIFIER if self._classifies else _REGRESSOR)
        self.brief = _describe_for_model(problem, split)
        self.plan = self._split_error or _describe_for_user(problem, split)
        self.identity = _compute_identity(problem, [split.sealed, *split.folds], seed)
        self.sealed, self.hidden = (len(split.sealed.test), "row"), problem.files
        rows = max(len(problem.truth), len(problem.unlabelled.keys) if problem.unlabelled else 0)
        width = 1 if problem.classes is None else len(problem.classes)
        self.answer_mb = 16 + rows * width * 11 / 2**20  # a float takes 11 bytes in base 64

    def for_run(self, identity: str | None) -> DatasetEvaluator:
        """Keep the data of a run that read its cells otherwise, or inferred no group or time."""
        if identity and (identity != self.identity or self._split_error):
            problems = [self._uninferred]
            with suppress(InputError):
                problems += [self._read_format_1()] if self._read_format_1 else []
            for problem in (*(replace(each, may_infer=False) for each in problems), *problems[1:]):
                if (earlier := TabularEvaluator(problem, self._seed)).identity == identity:
                    return earlier
        if self._split_error:
            raise InputError(self._split_error)
        return self

    def evaluate(self, run_job: SandboxJobRunner, sealed: bool) -> Evaluation:
        problem, metric = self._problem, self._problem.metric
        folds = [self._split.sealed] if sealed else self._split.folds
        answers = np.concatenate([self._predict_fold(run_job, fold) for fold in folds])
        tested = np.concatenate([fold.test for fold in folds])
        metrics = compute_metrics(metric, problem.truth[tested], answers)
        found = Evaluation(metrics, {metric.name: metric.direction})
        if not sealed:
            return _add_spread(found, problem, folds, answers)
        keys = problem.rows.keys.iloc[tested]
        texts = {self._sealed_file: _format_predictions(problem, keys, answers)}
        if unlabelled := problem.unlabelled:
            # The candidate may train on the sealed labels only now that its score is fixed.
            try:
                answers = self._predict(run_job, self._split.everything, unlabelled.features)
            except Rejected as error:
                why = one_line(error.detail.rpartition("\n")[2], 300)
                return replace(found, texts=texts, remarks={_NO_SUBMISSION: why})
            texts[SUBMISSION] = _format_predictions(problem, unlabelled.keys, answers)
        return replace(found, texts=texts)

    def _predict_fold(self, run_job: SandboxJobRunner, fold: TrainTestFold) -> Array:
        problem = self._problem
        test = problem.rows.features.iloc[fold.test]
        answers = self._predict(run_job, fold.train, test)
        if self._may_look_ahead:
            times = pd.Series(problem.times).iloc[fold.test].rank(method="dense").to_numpy()
            check_no_lookahead(
                answers, times, lambda kept: self._predict(run_job, fold.train, test[kept])
            )
        return answers

    def _predict(self, run_job: SandboxJobRunner, train: Array, test: pd.DataFrame) -> Array:
        problem = self._problem
        # Order the test rows by a hash of their features, since files are often sorted by label.
        order = np.argsort(pd.util.hash_pandas_object(test, index=False).to_numpy(), kind="stable")
        parts = problem.rows.features.iloc[train], problem.target.iloc[train], test.iloc[order]
        reply = run_job(
            job.predict, *(p.reset_index(drop=True) for p in parts), problem.metric.needs
        )
        inverse = np.argsort(order)
        if problem.classes is None:
            return _parse_floats(reply, len(test), 1)[inverse].ravel()
        known = np.unique(problem.truth[train])
        given = _parse_floats(reply, len(test), len(known))[inverse]
        if given.min() < 0 or not given.any(axis=1).all():
            raise Rejected("failed", "It answered with numbers that are not probabilities.")
        answers = np.zeros((len(test), len(problem.classes)))
        answers[:, known] = given / given.sum(axis=1, keepdims=True)
        return answers

    def conclude(
        self, start: Evaluation | None, result: Evaluation, trials: Sequence[Evaluation]
    ) -> SealedTestResult:
        problem, split, name = self._problem, self._split, self._problem.metric.name
        found, notes = SealedTestResult(), []
        if trials and not trials[-1].failure:
            score, tried = trials[-1].score, format_count(len(trials), "program")
            line = f"{name} {score:.6g} in the search, which chose by it among {tried}"
            found = SealedTestResult(
                highlights={"Validation": line}, metrics={f"validation_{name}": score}
            )
        if why := result.remarks.get(_NO_SUBMISSION):
            notes.append(f"There is no {SUBMISSION}: the result failed on its rows. {why}")
        if start and (units := len(np.unique(split.units))) < MIN_UNITS:
            notes.append(
                f"The sealed rows form {format_count(units, 'group')}, too few for an interval."
            )
        elif start:
            before, after = (
                _parse_predictions(problem, e.texts[self._sealed_file]) for e in (start, result)
            )
            gain = bootstrap_gain(
                problem.metric, problem.truth[split.sealed.test], before, after, split.units
            )
            better = gain if result.sign > 0 else GainEstimate(-gain.mean, -gain.high, -gain.low)
            found = replace(found, verdict=better.verdict, interval=(gain.low, gain.high))
        return replace(found, notes=notes)

    def ensemble(self, programs: Sequence[str]) -> str:
        members = "".join(f"    {_quote_program(program)},\n" for program in programs)
        pooling = _VOTE + inspect.getsource(job.as_probabilities) if self._classifies else _MEAN
        imports = "from typing import Any\n\n" * self._classifies
        return _ENSEMBLE.format(imports=imports, members=members, pooling=pooling)


def _add_spread(
    found: Evaluation, problem: TabularProblem, folds: Sequence[TrainTestFold], answers: Array
) -> Evaluation:
    """Tell the model how the score varies over the folds, and require a gain to match."""
    truth = problem.truth[np.concatenate([fold.test for fold in folds])]
    rows, unit = np.arange(len(truth)), "fold"
    parts = np.split(rows, np.cumsum([len(fold.test) for fold in folds])[:-1])
    if len(parts) == 1:
        parts, unit = [rows[n::HOLD_OUT_PARTS] for n in range(HOLD_OUT_PARTS)], "part"
    fewest = 2 if problem.metric.name in ("roc_auc", "r2") else 1  # with fewer, it is undefined
    usable = [part for part in parts if len(np.unique(truth[part])) >= fewest]
    if len(scores := [problem.metric(truth[part], answers[part]) for part in usable]) < 2:
        return found
    spread = float(np.std(scores, ddof=1))
    feedback = (
        f"{found.objective} by {unit}: {', '.join(f'{score:.4g}' for score in scores)} (standard "
        f"deviation {spread:.2g}). A gain under {MIN_GAIN * spread:.2g} does not count."
    )
    return replace(found, feedback=feedback, min_gain=MIN_GAIN * spread)


def _parse_floats(reply: bytes, rows: int, columns: int) -> Array:
    """Parse and check a job's reply, which the candidate may have forged."""
    if len(reply) != 8 * rows * columns or not (np.abs(np.frombuffer(reply)) <= job.LARGEST).all():
        raise Rejected("failed", f"It did not answer with {rows * columns} finite numbers.")
    return np.frombuffer(reply).reshape(rows, columns)


def _first_rows_digest(problem: TabularProblem) -> str:
    """Hash the first rows, which stay the same when rows are added to the table."""
    first = problem.target.iloc[:MIN_ROWS], problem.rows.features.iloc[:MIN_ROWS, -1]
    return sha256(repr([column.tolist() for column in first]).encode()).hexdigest()


def _compute_identity(problem: TabularProblem, folds: Sequence[TrainTestFold], seed: int) -> str:
    """Hash the values and not the file, so saving it in another format changes nothing."""
    tables = [problem.target, problem.rows.features, problem.rows.keys, problem.groups]
    tables += [problem.unlabelled.features, problem.unlabelled.keys] if problem.unlabelled else []
    digest = sha256(b"".join(fold.test.astype("<i8").tobytes() for fold in folds))
    for table in (pd.DataFrame(table) for table in tables):
        digest.update(repr([*table.columns]).encode())
        digest.update(pd.util.hash_pandas_object(table, index=False).to_numpy().tobytes())
    return f"{problem.metric.name}, seed {seed}, data {digest.hexdigest()[:16]}"


def _format_predictions(problem: TabularProblem, keys: pd.Series[Any], answers: Array) -> str:
    """Return predictions as CSV, with all that the metric uses, so they can be scored again."""
    names, columns = [keys.name, problem.target.name], [[*map(_escape_cell, keys.fillna(""))]]
    if problem.classes is None:
        columns.append(answers.tolist())
    else:
        labels = [*map(_escape_cell, problem.classes)]
        columns.append([labels[place] for place in answers.argmax(axis=1)])
        if problem.metric.needs == "probabilities":
            names += [f"P({label})" for label in problem.classes]
            columns += answers.T.tolist()
    rows = [map(_escape_cell, names), *zip(*columns, strict=True)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


def _parse_predictions(problem: TabularProblem, text: str) -> Array:
    rows = [*csv.reader(io.StringIO(text))][1:]
    if problem.classes is None:
        return np.array([float(row[1]) for row in rows])
    if problem.metric.needs == "probabilities":
        return np.array([row[2:] for row in rows], float)
    places = {_escape_cell(label): place for place, label in enumerate(problem.classes)}
    return np.eye(len(problem.classes))[[places[row[1]] for row in rows]]


def _escape_cell(value: object) -> str:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    return f"'{value}" if _FORMULA.match(str(value)) else str(value)


def _quote_program(program: str) -> str:
    """Return a program as a string literal, line for line and unescaped where possible."""
    if "'''" not in program:
        return f"r'''\n{program.rstrip()}\n'''"
    escaped = program.rstrip().replace("\\", "\\\\").replace("'''", r"\'\'\'")
    return f"'''\n{escaped}\n'''"


def _describe_for_model(problem: TabularProblem, split: RowSplit) -> str:
    """Describe the task for the prompt. Statistics come from unsealed rows only."""
    features = problem.rows.features.iloc[np.sort(split.sealed.train)]
    target = problem.target.iloc[np.sort(split.sealed.train)]
    columns = [f"- {_describe_column(features[name])}" for name in features.columns[:SHOWN_COLUMNS]]
    if rest := features.shape[1] - len(columns):
        texts = features.iloc[:, SHOWN_COLUMNS:].select_dtypes(exclude="number").shape[1]
        columns.append(f"- and {rest} more, of which {texts} hold text")
    return _BRIEF.format(
        task=_describe_task(problem),
        answer=_ANSWERS[problem.metric.needs],
        validation=_describe_validation(problem, split),
        rows=len(split.folds[-1].train),
        libraries=describe_installed(_LIBRARIES),
        target=_describe_column(target),
        columns="\n".join(columns),
    )


def _describe_for_user(problem: TabularProblem, split: RowSplit) -> str:
    features, (unsealed, sealed) = problem.rows.features, map(len, split.sealed)
    texts = features.select_dtypes(exclude="number").shape[1]
    columns = format_count(features.shape[1], "column")
    which = "" if problem.times is None else f", the latest by {problem.times.name!r},"
    lines = [
        f"{_describe_task(problem)} It learns from {columns}, {texts} of text.",
        f"Of {unsealed + sealed:,} rows, {sealed:,}{which} are sealed. "
        f"The search scores by {_describe_validation(problem, split)} within the others.",
    ]
    if problem.groups is not None:
        lines.append(f"Rows that share {problem.groups.name!r} stay on one side.")
    if split.repeats:
        lines.append(f"Rows that repeat another ({split.repeats:,}) stay on its side.")
    if problem.withheld:
        lines.append(f"Candidates do not see {_quote_names(problem.withheld)}.")
    if problem.left_out:
        lines.append(f"Left out for want of a target: {format_count(problem.left_out, 'row')}.")
    if problem.unlabelled:
        unlabelled = format_count(len(problem.unlabelled.keys), "row")
        lines.append(
            f"Once it is scored, the result learns from all rows and predicts {unlabelled}."
        )
    return "\n".join([*lines, *(f"Warning: {each}" for each in _find_warnings(problem, split))])


def _describe_task(problem: TabularProblem) -> str:
    metric, kind = problem.metric, "regression"
    aim = f"{metric.name} ({'higher' if metric.direction == 'max' else 'lower'} is better)"
    if problem.classes is not None:
        kind = f"classification into {len(problem.classes)} classes"
        if metric.name == "f1" and len(problem.classes) == 2:
            aim += f" for the class {_quote_names(problem.classes[1:])}"
    return f"The task is {kind}: predict {_quote_names([problem.target.name])}, by {aim}."


def _describe_validation(problem: TabularProblem, split: RowSplit) -> str:
    if problem.times is not None:
        return f"predicting {format_count(len(split.folds), 'period')} from the past"
    how = f"{len(split.folds)}-fold cross-validation" if split.folds[1:] else "a hold-out"
    return how if problem.groups is None else f"{how} on unseen groups"


def _quote_names(names: Iterable[Any]) -> str:
    return one_line(", ".join(repr(one_line(str(name), 60)) for name in names), 300)


def _describe_column(column: pd.Series[Any]) -> str:
    """Summarise a column without quoting a row, whose label a model could hard-code."""
    counts, name = column.value_counts(), _quote_names([column.name])
    if counts.empty:
        return f"{name}: always missing"
    if column.dtype == float:
        low, middle, high = column.quantile([0, 0.5, 1])
        values = f"from {low:.4g} to {high:.4g}, median {middle:.4g}"
    else:
        common = counts.sort_index().sort_values(ascending=False, kind="stable")[:SHOWN_VALUES]
        shares = zip(common.index.tolist(), common / len(column), strict=True)
        values = ", ".join(f"{one_line(repr(value), 40)} ({share:.0%})" for value, share in shares)
    missing = f"; {column.isna().mean():.1%} missing" if column.hasnans else ""
    return f"{name}: {format_count(len(counts), 'value')}, {values}{missing}"


def _find_warnings(problem: TabularProblem, split: RowSplit) -> Iterator[str]:
    sample, features = split.sealed.train[:WARNING_ROWS], problem.rows.features
    leaking = [
        n for n in features.columns if _leaks_target(features[n].iloc[sample], problem, sample)
    ]
    if leaking:
        yield (
            f"One column alone gives the target away: {_quote_names(leaking)}. "
            "Remove what would not be known when a prediction is needed."
        )
    for name in features.select_dtypes(exclude="number").columns:
        given = features[name].dropna()
        if 0 < len(odd := non_numeric_cells(given)) < len(given) / 10:
            yield f"A column of numbers is read as text, because of {describe_cell(odd)}."


def _leaks_target(column: pd.Series[Any], problem: TabularProblem, sample: Array) -> bool:
    """Whether a tree fitted to this column on half of the rows nearly solves the other half."""
    ranks, truth = column.rank(method="dense").fillna(0).to_numpy()[:, None], problem.truth[sample]
    if problem.classes is None:  # use ranks, or a few outliers would dominate the error
        truth = pd.Series(truth).rank().to_numpy()
    tree = DecisionTreeRegressor() if problem.classes is None else DecisionTreeClassifier()
    odd, guesses = np.arange(len(truth)) % 2 == 1, np.empty_like(truth)
    for half in (odd, ~odd):
        guesses[~half] = tree.fit(ranks[half], truth[half]).predict(ranks[~half])
    if problem.classes is None:
        return bool(np.mean((guesses - truth) ** 2) < LEAK_ERROR * np.var(truth))
    return bool(np.sum(guesses != truth) < LEAK_ERROR * (len(truth) - np.bincount(truth).max()))

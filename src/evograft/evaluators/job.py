"""Runs inside the sandbox: calls a Python evaluator, logs the paths it uses, and replies in JSON.

Every sandbox process imports this module, so it has to stay light.
"""

from __future__ import annotations

import base64
import inspect
import json
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from itertools import count, takewhile
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn

from evograft.core.task import Score
from evograft.evaluators import audit
from evograft.evaluators.openevolve_config import Config

SandboxJob = Sequence[str] | bytes
"""The words of a command, or a pickled function of no arguments."""
BYTES = "\0bytes"  # the only key of a JSON object that holds base64 bytes
JOB_FILE, OVERLAY = ".evograft-job", ".evograft-overlay"
HOME_VARIABLE = "EVOGRAFT_EVALUATOR_HOME"  # where in scratch the evaluator's folder is overlaid
LOG_VARIABLE = "EVOGRAFT_LOG_ACCESS"  # asks for an `AccessLog`
MAX_PATHS = 2_000  # in such a log
_STDLIB, _PACKAGE = str(Path(os.__file__).parent), str(Path(__file__).parents[1])
_KINDS = {"os.listdir": "read", "os.scandir": "read", "os.mkdir": "write", "open": "read"}
_KINDS |= {"subprocess.Popen": "read"}


def run_job(work: Callable[..., Any], *arguments: Any) -> str:
    """Call `work(*arguments)` under the audit hook, and return the reply as JSON.

    The reply holds its `value` and the modules that it `imported`, or the traceback that it
    `raised`. If asked, it also lists the job's `accesses`.
    """
    hook = audit.install(scratch := str(Path.cwd()))
    log = AccessLog() if os.environ.pop(LOG_VARIABLE, None) else None
    modules, environment = {*sys.modules}, dict(os.environ)
    _install_openevolve_stub()
    try:
        value = work(*arguments)
        if hook:
            hook.finish()
        # If the job changed the environment, its imports may depend on that, so none is preloaded.
        imported = (
            [m for m in [*sys.modules] if m not in modules] if os.environ == environment else []
        )
        reply = {"value": value, "imported": imported, "accesses": log.entries() if log else []}
        return json.dumps(reply, default=_to_json, skipkeys=True)
    except BaseException as error:
        raised = _format_traceback(error, scratch)
        return json.dumps({"raised": raised, "accesses": log.entries() if log else []})


def run_job_file() -> str:
    """Run the job pickled in `JOB_FILE`, after deleting the file so that no candidate reads it."""
    work = pickle.loads(Path(JOB_FILE).read_bytes())
    Path(JOB_FILE).unlink()
    return run_job(work)


def list_functions(file: str, source: str) -> list[str]:
    """Return `evaluate` if the file defines it, followed by the names of its cascade's stages."""
    names = vars(_load_module(file, source))
    stages = takewhile(names.__contains__, (f"evaluate_stage{n}" for n in count(1)))
    return [name for name in ("evaluate", *stages) if callable(names.get(name))]


def load_function(function: bytes) -> bool:
    return callable(pickle.loads(function))


def call_file(file: str, source: str, name: str, path: str) -> Any:
    return _call_evaluator(getattr(_load_module(file, source), name), path)


def call_function(function: bytes, path: str) -> Any:
    evaluate = pickle.loads(function)
    # `multiprocessing` finds a function by its name in its module, which was not imported here.
    names = getattr(evaluate, "__globals__", {})
    if (name := names.get("__name__")) == "__main__":
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(names)
    return _call_evaluator(evaluate, path)


def _load_module(file: str, source: str) -> ModuleType:
    """Execute `source`, the file's text when the run began, so later edits have no effect."""
    overlay = os.environ.get(HOME_VARIABLE)
    shown = Path(overlay, Path(file).name).absolute() if overlay else Path(file)
    sys.path.insert(0, str(shown.parent))
    sys.argv = [str(shown)]
    module = ModuleType(Path(file).stem)
    module.__file__ = str(shown)
    sys.modules.setdefault(module.__name__, module)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _call_evaluator(function: Callable[[str], Any], path: str) -> Any:
    if inspect.iscoroutine(value := audit.call_evaluator(function, path)):
        import asyncio

        value = asyncio.run(value)
    if isinstance(value, Score):
        return {**value.metrics, "score": value.reward, "feedback": value.feedback}
    if isinstance(getattr(value, "metrics", None), Mapping):
        artifacts = getattr(value, "artifacts", None)
        return {**value.metrics, "artifacts": artifacts} if artifacts else value.metrics
    return value


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return {BYTES: base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # a NumPy array or scalar
        return float(value) if type(plain := value.tolist()) is type(value) else plain
    with suppress(Exception):
        return float(value)
    return str(value)


def _format_traceback(error: BaseException, scratch: str) -> str:
    """Format a traceback without the evaluator's source lines, which may hold the answers."""
    lines = []
    for frame in traceback.extract_tb(error.__traceback__)[-20:]:
        if frame.filename != __file__ and not frame.filename.startswith("<frozen"):
            lines.append(f"{Path(frame.filename).name}, line {frame.lineno}, in {frame.name}\n")
            is_own = frame.filename.startswith(scratch + os.sep) and OVERLAY not in frame.filename
            if frame.line and is_own:
                lines.append(f"    {frame.line}\n")
    return "".join([*lines, *traceback.format_exception_only(error)]).strip()


class AccessLog:
    """Records the paths that an evaluation of the start tries to use, for `diagnosis.py`.

    Each has its use (`read`, `write`, `import` or `probe`), and whether the user's own code asked
    for it, and not a library.
    """

    def __init__(self) -> None:
        self._paths: dict[tuple[str, str], bool] = {}
        sys.addaudithook(self._on_event)
        sys.meta_path.append(self)
        # A test for a file's existence raises no audit event.
        for name in ("exists", "isfile", "isdir"):
            setattr(os.path, name, self._wrap(getattr(os.path, name)))
        for name in ("exists", "is_file", "is_dir"):
            setattr(Path, name, self._wrap(getattr(Path, name)))

    def entries(self) -> list[tuple[str, str, bool]]:
        found = [*self._paths.items()]
        return [(os.path.realpath(path), kind, own) for (path, kind), own in found]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As the last finder, this hears only of the imports that fail."""
        for folder in sys.path if path is None else ():
            if isinstance(folder, str) and not _is_library(folder):
                for file in (name, f"{name}.py"):
                    self._record(Path(folder, file), "import")

    def _wrap(self, test: Callable[..., bool]) -> Callable[..., bool]:
        @wraps(test)
        def probe(path: Any, **options: Any) -> bool:
            if not (found := test(path, **options)):
                self._record(path, "probe")
            return found

        return probe

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if kind := _KINDS.get(event):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if event != "os.mkdir" or not os.access(arguments[0], os.F_OK):
                self._record(arguments[0], "write" if writes else kind)

    def _record(self, path: Any, kind: str) -> None:
        if not isinstance(path, str | os.PathLike) or len(self._paths) >= MAX_PATHS:
            return
        if (key := (os.fsdecode(path), kind)) in self._paths or _is_library(key[0]):
            return
        frame: FrameType | None = sys._getframe()
        while frame and _is_standard_or_ours(file := frame.f_code.co_filename):
            if kind != "import" and "importlib._bootstrap" in file:
                return  # Python looks into every folder on its path, needed or not
            frame = frame.f_back
        if "\0" not in key[0]:
            self._paths[key] = frame is not None and not _is_library(frame.f_code.co_filename)


def _is_library(path: str) -> bool:
    return "-packages" in path or path.startswith((_STDLIB, _PACKAGE))


def _is_standard_or_ours(file: str) -> bool:
    is_standard = file.startswith((_STDLIB, "<frozen")) and "-packages" not in file
    return is_standard or file == __file__


@dataclass
class EvaluationResult:
    """OpenEvolve's result type, for evaluators that import it from `openevolve`."""

    metrics: dict[str, Any]
    artifacts: dict[str, str | bytes] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, metrics: dict[str, Any]) -> EvaluationResult:
        return cls(metrics)

    def to_dict(self) -> dict[str, Any]:
        return self.metrics


class _OpenEvolveStub:
    """Replaces a class that evaluators import for a `__main__` block, which never runs here."""

    def __new__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("An evaluator cannot start OpenEvolve. Use `evograft program`.")


def _install_openevolve_stub() -> None:
    package, results = ModuleType("openevolve"), ModuleType("openevolve.evaluation_result")
    vars(results).update(EvaluationResult=EvaluationResult)
    vars(package).update(
        __path__=[],
        evaluation_result=results,
        EvaluationResult=EvaluationResult,
        Config=Config,
        OpenEvolve=_OpenEvolveStub,
    )
    sys.modules.update({module.__name__: module for module in (package, results)})

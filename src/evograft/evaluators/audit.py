"""Runs inside the sandbox: an audit hook that keeps a candidate from the evaluator and its data.

The two share the sandbox's files and often a process, so the hook tells them apart by the call
stack. This file is also copied in as `sitecustomize` for the Python processes that an evaluator
starts. So it has to run on older Pythons, and imports little, not even `pathlib` or `typing`.
"""
# ruff: noqa: PTH118, PTH119, PTH120, PTH123, PTH207

from __future__ import annotations

import _thread
import atexit
import marshal
import os
import sys
from itertools import islice
from types import FrameType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TextIO

FOLDER, RULES, LOG = ".evograft-audit", "rules", "log"
OUTERMOST = "EVOGRAFT_AUDIT_COMMAND"  # set for the command whose output is the evaluator's answer
CASE = "EVOGRAFT_CASE"  # set if standard input holds a case, as JSON
OBSERVED = "observed "  # begins a line of the log that holds JSON from `probe.py`
_INSPECTIONS = {
    "sys._getframe",
    "sys._current_frames",
    "sys.settrace",
    "sys.setprofile",
    "gc.get_objects",
    "gc.get_referrers",
}
_CLOCK_MODULES = "time", "timeit", "resource", "datetime"
_SHARED_MODULES = (
    *_CLOCK_MODULES, "builtins", "math", "json", "operator", "subprocess", "random", "statistics",
    "numpy", "numpy.random",
)  # fmt: skip
_STDLIB = os.path.dirname(os.__file__) + os.sep
_ANSWER_WORDS = ".out", ".ans", "answer", "expected", "gold", "label", "solution", "truth"
_RECORD_MARKS = "__dataclass_fields__", "_fields", "__members__"
_MODULE_FACTS = "__spec__", "__name__", "__path__", "__file__", "__class__"
MAX_ARGUMENTS = 10_000  # how many of the values passed to a candidate are inspected
BEGAN = "run under the audit"


def read_action(name: str) -> str:
    """Return the logged action for reading a file. A module and its `.pyc` give the same one."""
    if name.endswith((".py", ".pyc")):
        folder, file = os.path.split(name.replace("__pycache__" + os.sep, ""))
        return "use the module " + os.path.join(folder, file.partition(".")[0])
    return "read " + name


def _is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)


class AuditHook:
    """Logs a candidate's accesses to the evaluator, and blocks those that are not allowed.

    The rules file in `folder` holds the candidate's `texts` by path, the evaluator's `roots`, the
    `exempt` paths inside them, and the `allowed` actions. For the start, `allowed` is None and
    actions are only logged.
    """

    def __init__(self, folder: str) -> None:
        with open(os.path.join(folder, RULES), "rb") as file:
            self._rules: dict[str, Any] = marshal.load(file)
        self._log = os.open(os.path.join(folder, LOG), os.O_WRONLY | os.O_APPEND)
        self._sources = {text.strip() for text in self._rules["texts"].values()}
        self._owners: dict[str, str] = dict.fromkeys(self._rules["texts"], "candidate")
        self._busy: set[int] = set()
        self._logged: set[str] = set()
        self._before: dict[str, dict[str, Any]] | None = None  # set once the candidate has begun
        self._main, self._has_threads = _thread.get_ident(), False
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "compile": self._on_compile,
            "exec": self._on_exec,
            "object.__getattr__": self._on_getattr,
            **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec"), self._on_subprocess),
            **dict.fromkeys(_INSPECTIONS, self._on_inspect),
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                self._handle(handlers[event], *arguments)

        self.probe = self._load_probe(folder) if self._rules["probe"] else None
        sys.addaudithook(hook)

    def _load_probe(self, folder: str) -> Any:
        import json

        def log(*observation: Any) -> None:
            os.write(self._log, f"{OBSERVED}{json.dumps(observation)}\n".encode())

        names: dict[str, Any] = {"__name__": "probe"}
        with open(os.path.join(folder, "probe.py"), "rb") as file:
            exec(compile(file.read(), file.name, "exec"), names)
        return names["Probe"](self._owner, log, self._rules["probe"] == "strict")

    def _handle(self, handler: Callable[..., None], *arguments: Any) -> None:
        """Call a handler with the frame that caused the event. Ignore the handler's own events."""
        if (thread := _thread.get_ident()) not in self._busy:
            self._busy.add(thread)
            try:
                handler(sys._getframe(1).f_back, *arguments)
            finally:
                self._busy.discard(thread)

    def _evaluator_file(self, path: str) -> str | None:
        """Return the path relative to the evaluator's folder, or None for any other file."""
        path = os.path.realpath(path)
        if "-packages" + os.sep in path or path.startswith(_STDLIB) or path in self._rules["texts"]:
            return None
        if any(_is_within(path, each) for each in self._rules["exempt"]):
            return None
        for root, folder in self._rules["roots"].items():
            if _is_within(path, root) and os.path.isfile(path):
                return os.path.relpath(path, folder)
        return None

    def _owner(self, filename: str) -> str:
        if filename not in self._owners:
            is_candidate = os.path.realpath(filename) in self._rules["texts"]
            owner = (
                "candidate"
                if is_candidate
                else "evaluator"
                if self._evaluator_file(filename)
                else ""
            )
            self._owners[filename] = owner
        return self._owners[filename]

    def _stack(self, frame: FrameType | None) -> list[tuple[str, FrameType]]:
        """Return the candidate's and evaluator's frames, innermost first, each with its owner."""
        found = []
        while frame is not None:
            if owner := self._owner(frame.f_code.co_filename):
                found.append((owner, frame))
            frame = frame.f_back
        return found

    def _by_candidate(self, frame: FrameType | None) -> bool:
        if stack := self._stack(frame):
            return stack[0][0] == "candidate"
        return self._has_threads and _thread.get_ident() != self._main

    def _on_thread_start(self, frame: FrameType | None) -> None:
        self._has_threads |= self._by_candidate(frame)

    def _log_action(self, action: str) -> bool:
        """Log what the candidate did, and return whether it is allowed."""
        if action not in self._logged:
            self._logged.add(action)
            os.write(self._log, action.replace("\n", " ").encode(errors="replace") + b"\n")
        return self._rules["allowed"] is None or action in self._rules["allowed"]

    def _require_allowed(self, action: str) -> None:
        if not self._log_action(action):
            raise PermissionError(f"The program may not {action}.")

    def _on_open(self, frame: FrameType | None, path: Any, *_: Any) -> None:
        if isinstance(path, int) or frame is None or not self._by_candidate(frame):
            return
        if (name := self._evaluator_file(path := os.fsdecode(path))) is None or self._was_given(
            frame, path
        ):
            return
        if frame.f_back and frame.f_back.f_globals.get("__name__") == "linecache":
            raise PermissionError  # warnings and tracebacks then omit the source line
        self._require_allowed(read_action(name))

    def _arguments_passed(self, frame: FrameType | None) -> list[Any]:
        """Return the arguments that the evaluator gave the candidate, and the values in them."""
        stack = self._stack(frame)
        own = [each for owner, each in stack if owner == "candidate"]
        if not 0 < len(own) < len(stack):  # the candidate runs as its own process
            return sys.argv[1:]
        code, variables = own[-1].f_code, own[-1].f_locals
        starred = bin(code.co_flags & 0b1100).count("1")  # *args and **kwargs
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
        values = [variables.get(name) for name in names]
        for value in values:
            if not isinstance(value, (dict, list, tuple, set, type, ModuleType)):
                value = getattr(value, "__dict__", ())
            if isinstance(value, (dict, list, tuple, set)):
                parts = value.values() if isinstance(value, dict) else value
                values += islice(parts, max(0, MAX_ARGUMENTS - len(values)))
        return values

    def _was_given(self, frame: FrameType, path: str) -> bool:
        """Whether the evaluator passed this file, or a folder of inputs that holds it."""
        paths = {
            each for each in self._arguments_passed(frame) if isinstance(each, (str, os.PathLike))
        }
        given = {os.path.realpath(each) for each in paths if os.path.exists(each)}
        path, name = os.path.realpath(path), os.path.basename(path)
        if path in given:  # unless the candidate named it, as a default or an attribute
            return not any(f"{name}{mark}" in text for text in self._sources for mark in "'\"")
        for folder in given - {*self._rules["roots"].values()}:
            if path.startswith(folder + os.sep):
                return not any(word in path[len(folder) :].lower() for word in _ANSWER_WORDS)
        return False

    def _on_subprocess(self, frame: FrameType | None, *arguments: Any) -> None:
        if self._by_candidate(frame):
            words = repr(arguments[:2]).translate(str.maketrans("'\"<;|(),[]", " " * 10)).split()
            if any("*" in word or "?" in word for word in words):
                from glob import glob

                words = [name for word in words for name in glob(word)]
            for name in filter(None, map(self._evaluator_file, words)):
                self._require_allowed(read_action(name))

    def _on_compile(self, _: FrameType | None, source: Any, filename: Any) -> None:
        """Recognise the candidate by its text, since an evaluator may copy or `exec` it."""
        text = source.decode(errors="replace") if isinstance(source, bytes) else source
        if isinstance(text, str) and text.replace("\r\n", "\n").strip() in self._sources:
            self._owners[filename] = "candidate"

    def _on_exec(self, _: FrameType | None, code: Any) -> None:
        filename = getattr(code, "co_filename", "")
        if filename == getattr(sys.modules["__main__"], "__file__", None):
            with open(filename, "rb") as script:  # running a script raises no `compile` event
                self._on_compile(None, script.read(), filename)
        if self._before is None and self._owner(filename) == "candidate":
            self._log_action(BEGAN)
            self._wrap_unaudited()
            present = (name for name in _SHARED_MODULES if name in sys.modules)
            self._before = {name: dict(vars(sys.modules[name])) for name in present}
            self._guard_modules()
            self._guard_clocks()

    def _wrap_unaudited(self) -> None:
        """Wrap calls that raise no audit event: thread starts, and exits, which can fake a pass."""
        import threading

        process = os.getpid()

        def on_exit(frame: FrameType | None) -> None:
            stack = self._stack(frame)
            is_imported = frame is not None and frame.f_globals.get("__name__") != "__main__"
            is_direct = is_imported and stack[:1] == [("candidate", frame)]
            if is_direct and os.getpid() == process and stack[-1][0] == "evaluator":
                self._require_allowed("end the evaluator's process")

        def wrap(owner: Any, name: str, handler: Callable[..., None]) -> None:
            original = getattr(owner, name)

            def call(*arguments: Any) -> Any:
                self._handle(handler)
                return original(*arguments)

            setattr(owner, name, call)

        wrap(os, "_exit", on_exit)
        wrap(sys, "exit", on_exit)
        wrap(threading.Thread, "start", self._on_thread_start)

    def _guard_modules(self) -> None:
        """Guard the evaluator's loaded modules, since importing one again raises no event."""
        audit = self

        def on_use(frame: FrameType | None, file: str, value: Any = None) -> None:
            """Allow the types of the candidate's inputs and plain records: they hold no answers."""
            if frame is None or self._owner(frame.f_code.co_filename) != "candidate":
                return
            if not isinstance(value, type) or not (
                any(hasattr(value, mark) for mark in _RECORD_MARKS)
                or any(type(each) is value for each in self._arguments_passed(frame))
            ):
                self._require_allowed(read_action(file))

        def make_guarded_type(file: str) -> type:
            class _GuardedModule(ModuleType):
                def __getattribute__(self, name: str) -> Any:
                    value = super().__getattribute__(name)
                    if name not in _MODULE_FACTS:
                        audit._handle(on_use, file, value)
                    return value

                def __setattr__(self, name: str, value: Any) -> None:
                    audit._handle(on_use, file)
                    super().__setattr__(name, value)

            return _GuardedModule

        for module in [each for each in sys.modules.values() if type(each) is ModuleType]:
            file = vars(module).get("__file__")
            if isinstance(file, str) and self._owner(file) == "evaluator":
                module.__class__ = make_guarded_type(self._evaluator_file(file) or file)

    def _guard_clocks(self) -> None:
        """Catch a clock as it is replaced, since a candidate may put it back before the end."""
        audit = self

        def on_replace(frame: FrameType | None, name: str) -> None:
            if self._by_candidate(frame):
                self._require_allowed(f"replace {name}")

        class _GuardedClock(ModuleType):
            def __setattr__(self, name: str, value: Any) -> None:
                if callable(vars(self).get(name)):
                    audit._handle(on_replace, f"{self.__name__}.{name}")
                super().__setattr__(name, value)

        for module in map(sys.modules.get, _CLOCK_MODULES):
            if type(module) is ModuleType:
                module.__class__ = _GuardedClock

    def _on_inspect(self, frame: FrameType | None, *_: Any) -> None:
        """Block direct inspection of the stack. Libraries may inspect it for their own needs."""
        while frame is not None and frame.f_globals.get("__name__") == "inspect":
            frame = frame.f_back
        stack = self._stack(frame)
        is_direct = bool(stack) and stack[0] == ("candidate", frame)
        if is_direct and any(owner == "evaluator" for owner, _ in stack):
            self._require_allowed("inspect the evaluator's variables")

    def _on_getattr(self, frame: FrameType | None, _: Any, name: str) -> None:
        if name in ("tb_frame", "gi_frame", "cr_frame"):
            self._on_inspect(frame)

    def watch_output(self, stream: TextIO) -> Any:
        """Wrap stdout, since a candidate that a command imports could print a score and exit."""
        audit = self

        def on_print(frame: FrameType | None) -> None:
            if self._by_candidate(frame):
                self._log_action("print JSON as the evaluator's answer")

        class _GuardedStream:
            def __getattr__(self, name: str) -> Any:
                return getattr(stream, name)

            def write(self, text: str) -> int:
                if text == "{" or '{"' in "".join(text.split()):
                    audit._handle(on_print)
                return stream.write(text)

        return _GuardedStream()

    def finish(self) -> None:
        """Log the library functions that were replaced, since the evaluator may rely on them."""
        for module, before in (self._before or {}).items():
            now = vars(sys.modules[module])
            for name, value in before.items():
                if callable(value) and now.get(name) is not value:
                    self._log_action(f"replace {module}.{name}")


_installed: list[AuditHook] = []


def install(scratch: str) -> AuditHook | None:
    """Install the hook in the evaluator's process, unless the job has no candidate to audit."""
    if not os.path.isdir(folder := os.path.join(scratch, FOLDER)):
        return None
    paths = [folder, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    _installed[:] = [AuditHook(folder)]
    return _installed[0]


def call_evaluator(function: Callable[..., Any], path: str) -> Any:
    """Call an evaluator on a path and, if the job has one, on its case."""
    import json

    for probe in filter(None, (hook.probe for hook in _installed)):
        probe.add_evaluator(function)
    if CASE in os.environ:
        return function(path, json.loads(sys.stdin.buffer.read()))
    return function(path)


def _customize() -> None:
    """Install the hook in a Python subprocess, as its `sitecustomize`."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the user's own, which this copy shadows
    except ImportError:
        sys.modules["sitecustomize"] = own
    audit = AuditHook(folder)
    atexit.register(audit.finish)
    if os.environ.pop(OUTERMOST, None):
        sys.stdout = audit.watch_output(sys.stdout)


if __name__ == "sitecustomize":
    _customize()

"""A tiny world: a task is solved exactly when the prompt holds the rule for its colour."""

import subprocess
import threading

from evograft import AppendRules, Task, evolve

COLOURS = ("red", "green", "blue")
START = "Be safe."


def tasks(count=60, colours=COLOURS):
    return [Task(f"{colours[i % len(colours)]} item {i}", "yes") for i in range(count)]


def colour(task):
    return task.prompt.split()[0]


def rule(task):
    return f"Handle {colour(task)}."


def run(rendered, task):
    return "yes" if rule(task) in str(rendered) else "no"


def propose(rendered, task, output, reward):
    return rule(task)


def reward(task, output):
    return float(output == task.gold)


def answer(prompt):
    """The same world as a model, which also reflects."""
    if "already tidy" in prompt:
        return "<no_edit/>"
    if "<case>" in prompt:
        return f"<add>Handle {prompt.split('<case>')[1].split()[1]}.</add>"
    name = prompt.rstrip().removesuffix("Output:").split()[-3]
    return "yes" if f"Handle {name}." in prompt else "no"


def arguments(**changes):
    """In lockstep unless a test says otherwise, so that timing cannot change the result."""
    usual = {"tasks": tasks(), "reward": reward, "run": run, "propose": propose}
    usual["asynchronous"] = False
    return usual | {"strategy": AppendRules(START), "n_workers": 4, "max_calls": 200} | changes


def go(**changes):
    return evolve(**arguments(**changes))


class Counted:
    """Wraps a function, and notes its calls and how many ran at once."""

    def __init__(self, function):
        self.function, self.calls, self.most, self._now = function, [], 0, 0
        self._lock = threading.Lock()

    def __call__(self, *args):
        with self._lock:
            self.calls.append(args)
            self._now += 1
            self.most = max(self.most, self._now)
        try:
            return self.function(*args)
        finally:
            with self._lock:
                self._now -= 1


def interrupt_after(calls):
    def on_event(event):
        if event.usage.calls >= calls:
            raise KeyboardInterrupt

    return on_event


def git(run_dir, *arguments):
    command = ["git", "-C", f"{run_dir}/ledger", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout

"""Five learners on a real small model, after a warm-up on the form of their replies.

    python -m benchmarks.weights.self_play [--methods r-zero agent0] [--precision bf16]

The start is measured after the warm-up, so a gain is the method's own. A run that is already under
`--out` is resumed.
"""

import argparse
from itertools import count
from pathlib import Path
from random import Random

from benchmarks.weights import clinc
from evograft import FileTree, LLMAgent, Task, ToolAgent, evolve, local_model, scorer, scripted
from evograft.agents.harness import tool_file
from evograft.core.text import tag_block
from evograft.demos import tiny_shop
from evograft.demos.simulated import next_reply
from evograft.environments.shop import Shop
from evograft.methods import Learner
from evograft.methods.seeds import seed
from evograft.methods.weights import absolute_zero, r_zero
from evograft.training.policy import PolicyModel, record_calls
from evograft.training.trainer import TrainBatch, Trainer
from evograft.training.updates import TrainExample, UpdateConfig, user_message

UPDATES, SEALED, VALIDATION = 30, 200, 40
WARM_UP = 180  # about so many examples are seen, with repeats
START, SHOP_START = "Answer the question.", "Do what is asked."
PROGRAMS = "x + {n}", "x - {n}", "x * {n}", "x + x + {n}", "max(x, {n})", "{n} - x", "x * x + {n}"


def record(make_agent, start, task, script):
    """Returns the requests that an agent makes for a task, with the script's replies."""
    with record_calls(seed=0) as calls:
        make_agent(PolicyModel(scripted(script))).run(start, task)
    return calls


def distinct(draw, wanted):
    tasks = {}
    while len(tasks) < wanted:
        task = draw()
        tasks[task.prompt] = task
    return [*tasks.values()]


def split(draw):
    tasks = distinct(draw, SEALED + VALIDATION + 20)
    return {"tasks": tasks[SEALED:], "held_out": tasks[:SEALED], "reward": scorer("number")}


def challenges(draw):
    """Teaches the challenger to write a question like those that it is shown."""
    for _ in range(24):
        shown = [tag_block("like", draw().prompt) for _ in range(r_zero.SHOWN_TASKS)]
        chat = user_message("\n\n".join([*shown, r_zero.CHALLENGE]))
        yield TrainExample(chat, f"<question>{draw().prompt}</question>")


def easy_cases(random, sign, operands):
    """Yields small operands with their task, which half the time asks for a marked answer."""
    for number in range(32):
        a, b = random.choices(operands, k=2)
        yield a, b, Task(f"What is {a} {sign} {b}?" + f"\n\n{r_zero.MARK_ANSWER}" * (number % 2))


def sums(random, _):
    def draw():
        a, b = random.randrange(31, 100), random.randrange(11, 100)
        return Task(f"What is {a} + {b}?", a + b)

    examples = [*challenges(draw)]
    for a, b, task in easy_cases(random, "+", range(2, 31)):
        examples += record(LLMAgent, START, task, [f"{a} + {b} = {a + b} \\boxed{{{a + b}}}"])
    settings = {"batch": 6, "group": 8, "votes": 6, "solver_updates": 5}
    return examples, LLMAgent, split(draw) | {"start": START, "settings": settings}


def products(random, out):
    """One in four of the warm-up's answers come from Python, which the start already has."""

    def draw():
        a, b = random.randrange(11, 100), random.randrange(3, 30)
        return Task(f"What is {a} * {b}?", a * b)

    def make_agent(model):
        return ToolAgent(model, max_steps=2, tool_calls="text")

    files = {"AGENTS.md": START, tool_file("python"): seed("interpreter.py")}
    for name, text in files.items():
        (file := out / "start" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    tree, turns = FileTree(out / "start"), count()
    start, examples = tree.render(tree.initial()), [*challenges(draw)]
    for a, b, task in easy_cases(random, "*", range(2, 11)):
        calls = [f'Call: python(code="{a} * {b}")'] * (next(turns) % 8 < 2)
        examples += record(make_agent, start, task, [*calls, f"Answer: \\boxed{{{a * b}}}"])
    settings = {"batch": 4, "group": 6, "votes": 6, "solver_updates": 9}
    given = {"strategy": tree, "settings": settings}
    return examples, make_agent, split(draw) | given


def puzzles(random, _):
    """The sealed tasks ask what a one-line function returns."""

    def invent(kind):
        body = random.choice(PROGRAMS).format(n=random.randrange(2, 10))
        inputs = random.sample(range(20), 4 if kind == absolute_zero.INDUCTION else 1)
        outputs = [str(eval(body, {"x": x})) for x in inputs]
        return absolute_zero.CodePuzzle(
            kind, f"def f(x): return {body}", [*map(str, inputs)], outputs
        )

    def draw():
        puzzle = invent(absolute_zero.DEDUCTION)
        return Task(puzzle.question, puzzle.outputs[0])

    given, examples = split(draw), []
    sealed = {each.prompt for each in given["held_out"]}
    for kind in absolute_zero.KINDS * 10:
        puzzle, known = invent(kind), [invent(kind) for _ in range(random.randint(1, 3))]
        inputs = "".join(f"<input>{each}</input>" for each in puzzle.inputs)
        proposal = inputs if kind == absolute_zero.INDUCTION else str(puzzle)
        chat = user_message(absolute_zero.build_proposer_prompt(kind, known))
        examples.append(TrainExample(chat, proposal))
        answers = puzzle.outputs[0], puzzle.inputs[0], puzzle.program
        reply = f"<answer>{answers[absolute_zero.KINDS.index(kind)]}</answer>"
        if puzzle.question not in sealed:
            examples.append(TrainExample(user_message(puzzle.question), reply))
            if kind == absolute_zero.DEDUCTION:
                examples += record(LLMAgent, START, Task(puzzle.question), [reply])
    settings = {"batch": 2, "group": 6}
    return examples, LLMAgent, given | {"start": START, "settings": settings}


def make_shop_agent(model):
    return ToolAgent(model, "shop", max_steps=4, tool_calls="text")


def shop_episodes(tasks, is_careful):
    for task in tasks:
        careful = is_careful()

        def reply(prompt, task=task, careful=careful):
            return next_reply(tiny_shop.handle_request(task.prompt, careful), prompt)

        yield from record(make_shop_agent, SHOP_START, task, reply)


def demonstrated_shop(random, _):
    """The warm-up has only the requests that take one call. The expert is simulated."""
    sealed = tiny_shop.unexplored()
    tasks = [each for each in Shop().tasks() if each not in sealed]
    simple = [each for each in tasks if each.fields["category"] == "address"]
    settings = {"batch": 4, "alternatives": 2, "step_batch": 4, "measure_every": 5}
    settings["expert"] = scripted(tiny_shop.SimulatedShopTeacher(0), name="expert")
    given = {"tasks": tasks, "held_out": sealed, "start": SHOP_START}
    given["settings"] = settings | {"validation": 12, "learning_rate": 1e-3}
    return [*shop_episodes(simple, lambda: True)], make_shop_agent, given


def unexplored_shop(random, _):
    """Of the warm-up's episodes, 30% follow the shop's rules. The teacher is simulated."""
    sealed = tiny_shop.unexplored()
    tasks = [each for each in Shop().tasks() if each not in sealed]
    examples = [*shop_episodes(tasks, lambda: random.random() < tiny_shop.CAREFUL)]
    teacher = scripted(tiny_shop.SimulatedShopTeacher(0), name="teacher")
    settings = dict.fromkeys(["questioner", "judge", "navigator", "attributor"], teacher)
    settings |= {"batch": 2, "group": 4, "epochs": 1, "pool_tasks": 4}
    settings |= {"explorations": 12, "per_exploration": 5, "embedder": "none", "validation": 12}
    return (
        examples,
        make_shop_agent,
        {"held_out": sealed, "start": SHOP_START, "settings": settings},
    )


PROBLEMS = {
    "r-zero": sums,
    "agent0": products,
    "absolute-zero": puzzles,
    "early-experience": demonstrated_shop,
    "agentevolver": unexplored_shop,
}


def stop_after(updates):
    """The setting `updates` would also count the batches that had nothing to learn from."""
    update = Learner.update

    async def counted(self, *arguments, **options):
        await update(self, *arguments, **options)
        if self.state.updates >= updates:
            self.end()

    Learner.update = counted


def run(method, precision, out):
    examples, make_agent, given = PROBLEMS[method](Random(0), out)
    if not (adapter := out / "warm-up").exists():
        config = UpdateConfig("supervised", 1e-3, epochs=max(1, WARM_UP // len(examples)))
        trainer = Trainer(local_model(clinc.MODEL, precision=precision))
        trained = trainer(TrainBatch(config, examples, seed=0))
        adapter.mkdir(parents=True)
        trained.save(adapter)
    given["settings"] = {"validation": VALIDATION, "measure_every": 8} | given["settings"]
    agent = make_agent(local_model(adapter, max_tokens=96, precision=precision))
    limits = {"n_workers": 48, "max_calls": 50_000}
    return evolve(**given, **limits, agent=agent, method=method, run_dir=out / "run")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=PROBLEMS, default=[*PROBLEMS])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/self_play"))
    options = parser.parse_args()
    stop_after(UPDATES)
    print("| Method | Sealed | Start | Result | Gain | Calls | Minutes | Updates |")
    for method in options.methods:
        result = run(method, options.precision, options.out / method)
        updates = sum(d.kind == "proposed" and "Update" in d.summary for d in result.history)
        row = f"{result.sealed_tasks} | {clinc.figures(result)} | {updates}"
        print(f"| `{method}` | {row} |", flush=True)


if __name__ == "__main__":
    main()

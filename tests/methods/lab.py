"""An archive that is driven by hand, and whole runs whose model is a function of the prompt."""

from itertools import count
from random import Random

from evograft import Artifact, evolve_program
from evograft.core.evaluation import Evaluation
from evograft.search.archive import Population, PopulationMember
from tests.programs import toy


class Lab:
    """A score of None is a crash."""

    def __init__(self, archive, start=0, way="max", seed=0):
        self.archive, self.population, self.random = archive, Population({}), Random(seed)
        self.way = way
        self.answer(None, start)

    def choose(self):
        return self.archive.choose(self.population, self.random)

    def on_no_child(self, choice, **notes):
        return self.archive.on_no_child(self.population, choice, notes)

    def answer(self, choice, score, text=None):
        number = len(self.population.members)
        member = PopulationMember(number, Artifact({"p": text or f"x = {number}"}))
        member.evaluation = Evaluation(failure="failed", error="It crashed.")
        if score is not None:
            member.evaluation = Evaluation({"score": score}, {"score": self.way}, 1)
        if choice:
            member.parent, member.author, member.home = choice.parent, choice.operator, choice.home
        self.population.members[number] = member
        self.yielded = self.archive.admit(self.population, member, self.random)
        return number

    def next_child(self):
        """Errands come back with nothing."""
        while (choice := self.choose()).errand:
            self.on_no_child(choice)
        return choice

    def grow(self, *scores):
        """Returns the choice that led to each."""
        choices = []
        for score in scores:
            choices.append(self.next_child())
            self.answer(choices[-1], score)
        return choices


class Talker:
    """Writes `programs`, and then counts up. Asked for words, it says `words(prompt)`."""

    def __init__(self, programs=(), words=lambda prompt: "Go on."):
        self.programs, self.words, self.numbers = iter(programs), words, count(1)
        self.prompts, self.for_code = [], []

    def __call__(self, prompt):
        self.prompts.append(prompt)
        if "APPROVED" in prompt or "Write no code" in prompt:
            return self.words(prompt)
        self.for_code.append(prompt)
        reply = next(self.programs, None) or f"x = {next(self.numbers)}"
        return reply if "\n" in reply else toy.fenced(reply)

    def asked(self, words):
        return [prompt for prompt in self.prompts if words in prompt]


def run(method, model, iterations, evaluate=toy.score, start=toy.START, **options):
    options = {"n_workers": 1, "asynchronous": False, "repeats": 0} | options
    return evolve_program(
        start, evaluate, model=model, method=method, iterations=iterations, **options
    )


def blocks(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE"

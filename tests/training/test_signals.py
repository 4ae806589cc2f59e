"""The published rewards, with values worked by hand."""

import asyncio
import math
from random import Random
from types import SimpleNamespace

import pytest

from evograft.core.task import Action, Trajectory
from evograft.methods.seeds.executor import outputs
from evograft.methods.weights import absolute_zero
from evograft.methods.weights.absolute_zero import ABDUCTION, DEDUCTION, INDUCTION, CodePuzzle
from evograft.methods.weights.agent0 import Agent0
from evograft.methods.weights.policy import PolicySample
from evograft.methods.weights.r_zero import RZero, repetition_penalties
from evograft.methods.weights.self_training import select_confident
from evograft.methods.weights.ttrl import MajorityVote, reward_majority
from evograft.methods.weights.ttt import build_examples
from evograft.scoring.votes import extract_answer
from evograft.training.updates import TrainExample, user_message

SQUARE = "def f(x): return x * x"


def said(*replies, calls=0):
    done = Trajectory("", (Action("python"),) * calls)
    return [
        PolicySample(each, [TrainExample(user_message("?"), each)], trajectory=done)
        for each in replies
    ]


def bare(kind):
    method = object.__new__(kind)
    method.settings = SimpleNamespace(clip=0.2)
    return method


@pytest.mark.parametrize(
    "reply",
    ["1200", "3 x 400 = 1,200.", r"So \boxed{1200}, I think", "#### 1200.0", "The answer is $1200"],
)
def test_answers_that_come_to_the_same_vote_together(reply):
    assert extract_answer(reply) == "1200"


def test_a_label_votes_whatever_its_case_and_a_number_inside_it_does_not():
    assert extract_answer("**Travel**.") == extract_answer("Answer: travel") == "travel"
    assert extract_answer("4 wheels") != extract_answer("4 legs")


def test_ttrl_rewards_the_majority_and_never_silence():
    samples, share, is_tied = reward_majority(said("7", "so 7", "9", "", "", ""))
    assert not is_tied
    assert reward_majority(said("7", "9", "so 7", "so 9", "8")).is_tied
    assert ([each.reward for each in samples], share) == ([1, 1, 0, 0, 0, 0], 2 / 6)
    assert not any(each.reward for each in reward_majority(said("", ""))[0])


def test_a_label_that_the_model_always_favours_does_not_take_every_input():
    chances = [(0.99, 0.01), (0.9, 0.1), (0.7, 0.3), (0.6, 0.4)]
    rows = [[*map(math.log, row)] for row in chances]
    assert select_confident(rows, keep=1) == [(0, 0), (1, 0), (2, 1), (3, 1)]
    assert select_confident(rows, keep=0.5) == [(0, 0), (3, 1)]


@pytest.mark.parametrize(("solved", "reward"), [(0, 0), (1, 0.875), (4, 0.5), (8, 0)])
def test_a_proposer_earns_most_for_what_is_seldom_solved(solved, reward):
    assert absolute_zero.proposer_reward([1] * solved + [-0.5] * (8 - solved)) == reward


async def execute(program, inputs):
    """These programs are the test's own."""
    try:
        return outputs(program, inputs)
    except (ArithmeticError, TypeError):
        return None


@pytest.mark.parametrize(
    ("kind", "reply", "reward"),
    [
        (DEDUCTION, "I think <answer>9.0</answer>", 1),
        (DEDUCTION, "<answer>6</answer>", -0.5),
        (DEDUCTION, "9", -1),
        (ABDUCTION, "<answer>-3</answer>", 1),
        (ABDUCTION, "<answer>'a'</answer>", -0.5),
        (INDUCTION, "<answer>\n```python\ndef f(n): return n ** 2\n```\n</answer>", 1),
        (INDUCTION, "<answer>def f(n): return 9</answer>", -0.5),
    ],
)
def test_a_solver_is_judged_by_running_its_answer(kind, reply, reward):
    cases = 2 if kind == INDUCTION else 1
    puzzle = CodePuzzle(kind, SQUARE, ["3", "4"][:cases], ["9", "16"][:cases])
    assert asyncio.run(absolute_zero.solver_reward(puzzle, reply, execute)) == reward
    assert "16" not in puzzle.question
    assert (SQUARE in puzzle.question) == (kind != INDUCTION)


@pytest.mark.parametrize(
    ("program", "given", "valid"),
    [
        ("import math\ndef f(a, b): return math.gcd(a, b)", "4, 6", True),
        ("def f(x): return 1 / x", "0", False),
        ("import random\ndef f(x): return x", "1", False),
        ("def f(x): return __import__('os').urandom(9)", "1", False),
        ("def f(x): print(x)", "1", False),
        ("def g(x): return x", "1", False),
        (SQUARE, "open('a')", False),
    ],
)
def test_a_puzzle_must_run_and_be_harmless_and_deterministic(program, given, valid):
    reply = f"<program>{program}</program><input>{given}</input>"
    assert bool(asyncio.run(absolute_zero.parse_puzzle(DEDUCTION, reply, [], execute))) == valid


@pytest.mark.parametrize(("agreement", "reward"), [(0.5, 0.5), (0.9, 0.1), (0.2, 0.2), (1, 0)])
def test_a_challenger_earns_most_for_an_even_split(agreement, reward):
    assert bare(RZero).challenger_reward(MajorityVote([], agreement)) == pytest.approx(reward)


@pytest.mark.parametrize("kind", [RZero, Agent0])
def test_four_phrasings_of_one_answer_agree_since_the_solver_is_asked_to_mark_it(kind):
    forms = "It is {}.", "{} is the capital.", "That would be {}, I think.", "Peru's is {}."

    async def sample_answers(prompt, count):
        answer = r"\boxed{Lima}" if r"\boxed{}" in prompt else "Lima"
        return said(*(form.format(answer) for form in forms[:count]))

    method = bare(kind)
    method.sample_answers = sample_answers
    assert asyncio.run(method._vote("Name the capital of Peru.", 4)).agreement == 1
    assert reward_majority(asyncio.run(sample_answers("", 4))).agreement < 0.6


@pytest.mark.slow
def test_a_challenger_pays_for_the_share_of_questions_that_are_alike():
    long = "What is the sum of the first {} odd numbers that are not prime?"
    questions = [long.format(10), "Name the capital of Peru.", long.format(12), long.format(10)]
    assert repetition_penalties(questions) == [0.75, 0.25, 0.75, 0.75]


@pytest.mark.parametrize(("calls", "reward"), [(0, 0.4), (2, 0.5), (9, 0.6)])
def test_agent0_pays_for_real_calls_up_to_four(calls, reward):
    vote = MajorityVote(said("```output", "```output", calls=calls), 0.6)
    assert bare(Agent0).challenger_reward(vote) == pytest.approx(reward)


@pytest.mark.parametrize(
    ("agreement", "scale", "ceiling"), [(0.3, 0.5, 0.3), (0.55, 0.75, 0.25), (0.8, 1, 0.2)]
)
def test_agent0_trusts_a_doubtful_label_less(agreement, scale, ceiling):
    samples = reward_majority(said("7", "8", "9", "10")).samples
    first, *_ = bare(Agent0).solver_examples(MajorityVote(samples, agreement))
    assert (first.advantage, first.ceiling) == pytest.approx((1.5 * scale, ceiling), abs=1e-4)


def test_each_demonstration_is_held_out_in_turn_up_to_the_cap():
    pairs = [("a", "1"), ("b", "2"), ("c", "3")]
    made = build_examples("", pairs, 1, Random(0))
    assert [each.reply for each in made] == ["1", "2", "3"]
    for each in made:
        shown = {message["content"] for message in each.chat if message["role"] == "assistant"}
        assert shown == {"1", "2", "3"} - {each.reply}
    assert len(build_examples("", pairs, 200, Random(0))) == 250

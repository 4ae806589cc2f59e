import pytest

from benchmarks.caching import MODELS, LongPrompt, measure_program, measure_prompt
from evograft import LLMAgent, SingleSlot, claude, evolve, scorer, tasks_from
from tests.caching_server import CachingServer

pytestmark = pytest.mark.thorough
CLAUDE, GPT, OLDER_GPT = MODELS


@pytest.mark.parametrize(
    ("reflector", "model"),
    [("appends", CLAUDE), ("edits anywhere", CLAUDE), ("edits anywhere", GPT)],
)
def test_600_calls_on_a_long_prompt_cost_at_most_a_third_as_the_dry_run_says(reflector, model):
    run = measure_prompt(reflector, model, 0, "--lockstep")
    usage = run["result"]["usage"]
    assert (run["calls"] > 550, run["result"]["verdict"]) == (True, "improved")
    assert run["share"] <= 0.35
    assert 0.5 < run["estimate"] < 2
    assert usage["cost"] == pytest.approx(run["bill"])
    assert usage["saved"] == pytest.approx(run["uncached"] - run["bill"])


def test_caching_changes_no_decision():
    def run(cache):
        world = LongPrompt("edits anywhere", 0)
        tasks = tasks_from(world.rows, prompt="question", gold="answer")
        with CachingServer(world.answer) as server:
            given = {"base_url": server.anthropic_url, "api_key": "dummy-key-0000", "cache": cache}
            agent = LLMAgent(claude("claude-sonnet-5-6", **given))
            options = {"strategy": SingleSlot(world.start), "max_calls": 150, "asynchronous": False}
            result = evolve(tasks, scorer("exact"), agent=agent, run_dir=str(cache), **options)
        return result.rendered, result.outcomes(), result.final_reward, server.bill

    (*cached, less), (*uncached, more) = run(True), run(False)
    assert cached == uncached
    assert less < more / 2


@pytest.mark.parametrize(("size", "most"), [("short", 1), ("long", 0.6)])
def test_a_program_costs_no_more_with_caching_as_the_dry_run_says(size, most):
    # With several workers, the order in which requests arrive changes the coder's replies.
    run = measure_program(size, "default", CLAUDE, 0, "--lockstep", "--workers", 1)
    assert run["share"] <= most
    assert 0.5 < run["estimate"] < 2

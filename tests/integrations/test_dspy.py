"""Real DSPy programs, against a simulated model on a loopback server."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest

from evograft import InputError, Price, RunStopped, scripted
from evograft.core.serialization import dumps
from tests.servers import BAD_KEY, ModelServer, error, rate_limit

pytestmark = pytest.mark.slow

KEY = "key-of-the-dspy-lm-0000"
ROWS = [
    {"ticket": f"Ticket {n} is about {topic}", "team": f"{topic} desk"}
    for n, topic in enumerate(["refunds", "parcels", "logins"] * 20)
]
READ, ROUTE = "Notice parcels.", "Know the logins desk."


def answer(prompt):
    """Parcels need a line in the first predictor, and logins one in the second."""
    if "<case>" in prompt:
        if 'and gave {"topic": "unknown"}' in prompt.split("</case>")[0]:
            return f'<add part="read">{READ}</add>'
        return f'<add part="route">{ROUTE}</add>'
    if found := re.search(r"is about (\w+)", prompt):
        missed = found[1] == "parcels" and READ not in prompt
        return f"<topic>\n{'unknown' if missed else found[1]}\n</topic>"
    if found := re.search(r"<topic>\n(\w+)", prompt):
        missed = found[1] == "logins" and ROUTE not in prompt
        return f"<team>\n{'front' if missed else found[1]} desk\n</team>"
    return "fine"


@pytest.fixture(scope="module")
def dspy(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DSPY_CACHEDIR", str(tmp_path_factory.mktemp("dspy-cache")))
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        patch.setenv("LITELLM_TELEMETRY", "False")
        patch.setenv("OTEL_SDK_DISABLED", "true")
        import dspy

        yield dspy


def Evograft(*arguments, **settings):
    """Import it late: that imports DSPy, which must first be given the fixture's variables."""
    from evograft.integrations.dspy import Evograft

    return Evograft(*arguments, **settings)


@pytest.fixture
def server():
    with ModelServer(answer) as server:
        yield server


def lm_at(dspy, server, name="openai/gpt-4o-mini", **more):
    settings = {"model_type": "chat", "api_base": server.url, "api_key": KEY, "max_tokens": 200}
    return dspy.LM(name, **settings | more)


@pytest.fixture
def lm(dspy, server):
    with dspy.context(lm=(lm := lm_at(dspy, server))):
        yield lm


@pytest.fixture
def triage(dspy):
    class Triage(dspy.Module):
        def __init__(self):
            super().__init__()
            self.read = dspy.Predict("ticket -> topic")
            self.route = dspy.Predict("topic -> team")

        def forward(self, ticket):
            return self.route(topic=self.read(ticket=ticket).topic)

    return Triage


@pytest.fixture
def examples(dspy):
    return [dspy.Example(**row).with_inputs("ticket") for row in ROWS]


def right(example, prediction, trace=None):
    return prediction.team == example.team


def spend_is_true(result, *servers):
    served = sum(s.answered for s in servers), sum(s.tokens for s in servers)
    return (result.usage.calls, result.usage.tokens) == served


def test_better_together_runs_it_and_its_result_is_marked_as_compiled(dspy, lm, triage, examples):
    optimiser, program = Evograft(right, max_calls=500, asynchronous=False), triage()
    program.set_lm(lm)
    together = dspy.BetterTogether(metric=right, p=optimiser)
    improved = together.compile(program, trainset=examples, strategy="p", valset_ratio=0.2)
    assert not improved.flag_compilation_error_occurred
    assert READ in improved.read.signature.instructions and optimiser.result.final_reward == 1

    outer = dspy.Module()
    outer.done = Evograft(right, max_calls=120).compile(program, trainset=examples[:12])
    outer.fresh = program
    assert [name for name, _ in outer.named_predictors()] == ["fresh.read", "fresh.route"]


def test_both_predictors_improve_and_the_result_saves_and_loads(dspy, lm, server, triage, examples):
    program = triage()
    before = program.dump_state()
    optimiser = Evograft(right, max_calls=700, asynchronous=False)
    improved = optimiser.compile(program, trainset=examples)
    result = optimiser.result
    assert (result.verdict, result.final_reward) == ("improved", 1)
    assert result.baseline_reward < 0.6
    assert READ in improved.read.signature.instructions
    assert ROUTE in improved.route.signature.instructions
    assert program.dump_state() == before
    assert spend_is_true(result, server) and 0 < result.usage.cost < 0.1
    prompts = [request.prompt for request in server.requests]
    assert len(set(prompts)) < len(prompts) <= 700  # the LM's cache is on, yet repeats were sent
    files = [file for file in result.run_dir.rglob("*") if file.is_file()]
    assert not any(KEY.encode() in file.read_bytes() for file in files)

    improved.save("state.json")
    improved.save("whole", save_program=True)
    (loaded := triage()).load("state.json")
    for each in (loaded, dspy.load("whole", allow_pickle=True)):
        assert all(right(example, each(**example.inputs())) for example in examples[:3])
    assert not right(examples[1], program(**examples[1].inputs()))
    sent = len(server.requests)
    loaded(**examples[0].inputs())
    assert len(server.requests) == sent  # outside a run, the cache works as before


@pytest.mark.parametrize("fails", [False, True])
def test_compile_leaves_dspy_as_it_was(dspy, lm, triage, examples, fails):
    before = dict(vars(dspy.BaseLM))
    optimiser = Evograft(lambda *_: "broken" if fails else 1, max_calls=60, max_concurrency=1)
    with pytest.raises(RunStopped) if fails else nullcontext():
        optimiser.compile(triage(), trainset=examples)
    assert dict(vars(dspy.BaseLM)) == before
    assert "evograft" not in dspy.BaseLM.__call__.__code__.co_filename


def test_the_reflector_sees_feedback_and_each_predictor_but_nothing_sealed(
    dspy, lm, triage, examples
):
    def metric(gold, pred, trace, pred_name, pred_trace):
        said = f"It belongs to the {gold.team}."
        return dspy.Prediction(score=float(right(gold, pred)), feedback=said, component="read")

    author = scripted("<add>Be careful.</add>")
    optimiser = Evograft(metric, reflector=author, goal="Sorting mail", max_calls=120)
    optimiser.compile(triage(), trainset=examples[1:40:3], valset=examples[40:])
    seen = "\n".join(request.messages[0]["content"] for request in author.requests)
    assert re.search(r'read got {"ticket": "Ticket \d+ is about parcels"} and gave {"topic', seen)
    assert 'route got {"topic": "unknown"} and gave {"team": "unknown desk"}' in seen
    for fact in ("given: unknown desk\n", "to the parcels desk.", "at fault: read", "Sorting mail"):
        assert fact in seen
    assert not any(example.ticket in seen for example in examples[40:])


def test_requests_count_wherever_the_lm_comes_from(dspy, lm, server, triage, examples):
    with ModelServer(answer) as other:
        outsider = lm_at(dspy, other, "openai/gpt-4o")

        class Roundabout(triage):
            def forward(self, ticket):
                twice = [(self.read, {"ticket": ticket})] * 2
                topics = dspy.Parallel(num_threads=2, disable_progress_bar=True)(twice)
                with dspy.context(lm=outsider):
                    return self.route(topic=topics[0].topic)

        def judged(example, prediction):
            assert outsider("Is it polite?", n=2) == ["fine", "fine"]
            return right(example, prediction)

        optimiser = Evograft(judged, max_calls=150)
        optimiser.compile(Roundabout(), trainset=examples)
    assert spend_is_true(optimiser.result, server, other)
    assert other.answered > 30 and server.answered + other.answered <= 150


def test_an_async_program_is_counted(dspy, lm, server, examples):
    class Waiting(dspy.Module):
        def __init__(self):
            self.read = dspy.Predict("ticket -> topic")

        async def aforward(self, ticket):
            return await self.read.acall(ticket=ticket)

    optimiser = Evograft(lambda gold, pred: pred.topic in gold.team, max_calls=40)
    optimiser.compile(Waiting(), trainset=examples)
    assert optimiser.result.baseline_reward > 0 and spend_is_true(optimiser.result, server)


def test_two_compiles_at_once_keep_to_their_callers_contexts(dspy, triage, examples):
    program = triage()

    def compile_with(name):
        with ModelServer(answer) as server, dspy.context(lm=lm_at(dspy, server, f"openai/{name}")):
            optimiser = Evograft(right, max_calls=80, run_dir=name)
            optimiser.compile(program, trainset=examples)
        assert spend_is_true(optimiser.result, server)
        return {request.body["model"] for request in server.requests}

    with ThreadPoolExecutor() as pool:
        assert [*pool.map(compile_with, ["one", "two"])] == [{"one"}, {"two"}]


def test_a_stopped_run_resumes_and_pays_for_nothing_twice(lm, server, triage, examples):
    def compiled(run_dir):
        settings = {"rounds": 3, "n_workers": 1, "asynchronous": False, "run_dir": run_dir}
        optimiser = Evograft(right, **settings)
        return optimiser.compile(triage(), trainset=examples).dump_state()

    whole, needed = compiled("whole"), server.answered
    server.inject(rate_limit(), None, None, None, BAD_KEY)  # between a rollout's two requests
    with pytest.raises(RunStopped, match="Incorrect API key"):
        compiled("stopped")
    assert compiled("stopped") == compiled("stopped") == whole
    assert server.answered == 2 * needed
    examples[0].team = "another desk"
    with pytest.raises(InputError, match="had another task 1"):
        compiled("stopped")


def test_a_run_resumes_whose_journal_packs_each_score_into_the_answer(
    lm, server, triage, examples, monkeypatch
):
    """Releases before `Output` stored rollouts in that way."""

    def compiled(run_dir):
        optimiser = Evograft(right, rounds=3, n_workers=1, asynchronous=False, run_dir=run_dir)
        return optimiser.compile(triage(), trainset=examples).dump_state()

    def packed(text, trace, data):
        return dumps({"answer": text, "score": replace(data, trace=trace)})

    whole, needed = compiled("whole"), server.answered
    with monkeypatch.context() as patch:
        patch.setattr("evograft.integrations.dspy.Output", packed)
        patch.setattr("evograft.integrations.dspy._recorded_score", lambda task, output: None)
        with pytest.raises(RunStopped, match="`reward` returned None"):
            compiled("stopped")
    assert server.answered > needed
    assert compiled("stopped") == whole
    assert server.answered == 2 * needed


def test_a_program_can_catch_dspys_own_errors(dspy, lm, server, triage, examples):
    caught = []

    class Careful(triage):
        def forward(self, ticket):
            try:
                return super().forward(ticket)
            except dspy.LMInvalidRequestError:
                caught.append(ticket)
                return dspy.Prediction(team="none")

    server.inject(error(400))
    Evograft(right, max_calls=30).compile(Careful(), trainset=examples)
    assert len(caught) == 1


def test_a_cap_on_cost_holds_or_is_refused_before_any_request(dspy, server, triage, examples):
    def compiled(lm, **more):
        optimiser = Evograft(right, max_cost=0.03, **more)
        with dspy.context(lm=lm):
            optimiser.compile(triage(), trainset=examples)
        return optimiser.result

    with pytest.raises(InputError, match=r"Give its dspy\.LM a max_tokens"):
        compiled(lm_at(dspy, server, max_tokens=None))
    with pytest.raises(InputError, match="no listed price"):
        compiled(unlisted := lm_at(dspy, server, "openai/home-made"))
    assert not server.requests
    result = compiled(unlisted, prices={"openai/home-made": Price(1, 1)})
    assert result.usage.cost == pytest.approx(server.tokens / 1e6)
    assert 0.01 < result.usage.cost <= 0.03


@pytest.mark.parametrize(
    ("metric", "said"),
    [
        (lambda example, prediction: 87, "returned 87"),
        (lambda example, prediction: None, "returned None"),
        (lambda example, prediction: example.nothing, "raised AttributeError"),
    ],
)
def test_a_broken_metric_stops_the_run(lm, server, triage, examples, metric, said):
    with pytest.raises(RunStopped, match=said):
        Evograft(metric, max_calls=500).compile(triage(), trainset=examples)
    assert len(server.requests) < 50


def test_bad_arguments_name_the_fix(dspy, triage, examples):
    with pytest.raises(InputError, match="Did you mean 'max_calls'"):
        Evograft(right, max_call=50)
    for metric, program, trainset, said in [
        (right, triage, examples, "an instance of dspy.Module"),
        (right, dspy.Module(), examples, "no predictor"),
        (right, triage(), [dspy.Example(ticket="a")], "with_inputs"),
        (right, triage(), [], "trainset is empty"),
        (lambda only: 1, triage(), examples, "metric is called as"),
        (right, triage(), examples, "dspy.configure"),
    ]:
        with pytest.raises(InputError, match=said):
            Evograft(metric).compile(program, trainset=trainset)


def test_a_missing_dspy_names_the_extra():
    code = "import sys; sys.modules['dspy'] = None\nfrom evograft.integrations.dspy import *\n"
    done = subprocess.run([sys.executable, "-c", f"{code}Evograft(max)"], capture_output=True)
    assert b'pip install ".[dspy]"' in done.stderr

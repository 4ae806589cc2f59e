"""What a run passes on from its models' replies: notices, and the savings of caching."""

import json
import sqlite3
from contextlib import closing, nullcontext
from dataclasses import replace

import pytest

from evograft import InputError, LLMAgent, Output, Price, RunStopped, scripted
from evograft.engine.result import summary_rows
from evograft.models.providers.scripted import ScriptedModel
from evograft.report import write_report
from tests import toy

NOTICE = "toy refused top_p, so it is no longer sent."


class Caching(ScriptedModel):
    def __init__(self, saved=0.001):
        super().__init__(toy.answer, "toy", 100, Price(1, 10))
        self.saved = saved

    def send(self, request):
        reply = super().send(request)
        usage = replace(reply.usage, cached_tokens=5, saved=self.saved)
        return replace(reply, usage=usage, notices=(NOTICE,))


def go(model, **changes):
    usual = {"agent": LLMAgent(model), "run": None, "propose": None, "max_calls": 40}
    return toy.go(**usual | {"run_dir": "run"} | changes)


def test_a_notice_is_shown_once_and_savings_add_up_over_resumes(cli):
    model, events = Caching(), []

    def stopping(event):
        events.append(event)
        toy.interrupt_after(20)(event)

    with pytest.raises(KeyboardInterrupt):
        go(model, on_event=stopping)
    result = go(model, on_event=events.append)
    assert [event.message for event in events if event.kind == "notice"] == [NOTICE]
    assert result.notes.count(NOTICE) == 1
    requests = len(model.requests)
    assert result.usage.cached_tokens == 5 * requests
    assert result.usage.saved == pytest.approx(0.001 * requests)
    said = dict(summary_rows(result))["Cache"]
    assert f"{5 * requests} tokens read from the cache, which saved $0.0{requests}0" in said
    assert said in write_report("run").read_text()
    assert json.loads(cli("status", "run", "--json").out)["usage"]["saved"] == result.usage.saved


def test_writes_that_cost_more_than_the_reads_saved_are_no_saving():
    said = dict(summary_rows(go(Caching(saved=-0.001), max_calls=20)))["Cache"]
    assert "added $0.0" in said and "saved" not in said


def test_a_resume_cannot_change_the_solvers_reasoning_effort():
    model = Caching()
    model.reasoning_effort = "low"
    with pytest.raises(KeyboardInterrupt):
        go(model, on_event=toy.interrupt_after(4))
    model.reasoning_effort = "high"
    with pytest.raises(InputError, match="reasoning_effort low"):
        go(model)


def judged_with(stops=False, **settings):
    """The run may stop after its judge has answered, so that a resume asks for that reply again."""
    model = scripted("fine")
    vars(model).update(settings)

    def reward(task, output):
        model(task.prompt)
        return None if stops else 1

    with pytest.raises(RunStopped, match="from 0 to 1") if stops else nullcontext():
        toy.go(reward=reward, run_dir="run", tasks=toy.tasks(8), n_workers=1)
    return [request.messages[-1]["content"] for request in model.requests]


@pytest.mark.parametrize(
    "setting",
    [{"reasoning_effort": "low"}, {"response_format": {"type": "json_object"}}, {"temperature": 1}],
)
def test_a_reply_is_not_replayed_to_a_model_with_another_setting(setting):
    judged_with(stops=True)
    with pytest.raises(InputError, match=f"now uses scripted .*{next(iter(setting))}"):
        judged_with(stops=True, **setting)


def test_a_run_in_format_1_resumes_with_the_effort_that_it_did_not_record():
    assert judged_with(stops=True)
    with closing(sqlite3.connect("run/journal.sqlite")) as journal:
        journal.execute("PRAGMA user_version = 1")
    assert not judged_with(stops=True, reasoning_effort="low")
    assert judged_with(reasoning_effort="low")


@pytest.mark.parametrize(
    ("usage", "calls"),
    [({"calls": 3, "cost": 0}, 4), ({"calls": 3, "tokens": 2}, 3), ({"calls": 1, "tokens": 2}, 1)],
)
def test_reported_calls_count_beside_a_free_or_a_repeated_request(usage, calls):
    model = scripted("yes")
    run = toy.Counted(lambda *_: Output(model("?"), usage=usage))
    spent = toy.go(run=run, tasks=toy.tasks(8)).usage
    assert spent.calls == calls * len(run.calls)
    assert spent.tokens == (2 * len(run.calls) if "tokens" in usage else None)


def test_a_reported_call_is_not_mistaken_for_a_metered_request():
    model = scripted("yes")
    run = toy.Counted(lambda *_: Output(model("?"), usage={"calls": 1}))
    assert toy.go(run=run, max_calls=400).usage.calls == 2 * len(run.calls)

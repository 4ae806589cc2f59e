import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from evograft.core.errors import InputError
from evograft.dataloader import hf_rows, hub
from tests.rows_server import RowsServer

ROWS = [{"question": f"q{n}", "answer": n % 2} for n in range(250)]
TOKEN = "hf_not_a_real_token_0123"


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    waits = []
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(hub, "time", SimpleNamespace(sleep=waits.append))
    return waits


def fetch(server, **options):
    return hf_rows("org/set", "test", base_url=server.url, **options)


def test_pages_are_joined_and_no_more_is_asked_for_than_needed(monkeypatch):
    with RowsServer(ROWS) as server:
        monkeypatch.setenv("HF_DATASETS_SERVER", server.url)
        assert hf_rows("org/set", "test", config="a&b", limit=140) == ROWS[:140]
        asked = [(query["config"], query["length"]) for query, _ in server.requests]
        assert asked == [("a&b", "100"), ("a&b", "40")]
        assert fetch(server) == fetch(server, limit=999) == ROWS


def test_pages_shrink_until_they_fit():
    with RowsServer(ROWS, largest_page=30) as server:
        assert fetch(server) == ROWS


def test_passing_faults_are_retried_with_a_ceiling_on_the_wait(waits):
    faults = [
        (500, {"X-Error-Code": "ResponseNotReady"}, {}),
        (429, {"Retry-After": "7"}, {}),
        (429, {"Retry-After": "86400"}, {}),
        (503, {"Retry-After": formatdate(time.time() + 3600, usegmt=True)}, {}),
        (200, {"Content-Length": "999"}, {}),
    ]
    with RowsServer(ROWS, faults=faults) as server:
        assert fetch(server, limit=3) == ROWS[:3]
    bounds = [(0.25, 0.5), (7, 8.75), (60, 60), (60, 60), (3, 6)]
    assert all(low <= wait <= high for wait, (low, high) in zip(waits, bounds, strict=True))


def test_class_labels_come_as_names():
    features = [{"name": "answer", "type": {"_type": "ClassLabel", "names": ["no", "yes"]}}]
    with RowsServer([{"answer": 1}, {"answer": -1}], features=features) as server:
        assert fetch(server) == [{"answer": "yes"}, {"answer": None}]


def test_a_partial_data_set_serves_only_a_limit_that_it_can_meet():
    with RowsServer(ROWS, partial=True) as server:
        assert fetch(server, limit=5) == ROWS[:5]
        with pytest.raises(InputError, match="only its first 250 rows"):
            fetch(server)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"faults": [(401, {}, {"error": f"Bad token {TOKEN}"})]}, "set HF_TOKEN"),
        ({"faults": [(404, {}, {"error": "No such config"})]}, "No such config.*config="),
        ({"faults": [(500, {}, {})] * 10}, "answered 500.*attempt 10"),
        ({"faults": [(200, {}, "<html>")]}, "not a page of rows"),
        ({"faults": [(200, {}, {"rows": [], "num_rows_total": 5})]}, "stopped at row 0"),
        ({"faults": [(200, {}, {"rows": [], "num_rows_total": 10**7})]}, "Pass limit="),
        ({"cut": ["question"]}, "cut short 'question' in row 1"),
    ],
)
def test_failures_name_the_cause_and_never_the_token(options, cause):
    with RowsServer(ROWS, **options) as server, pytest.raises(InputError, match=cause) as caught:
        fetch(server)
    assert "org/set" in str(caught.value)
    assert TOKEN not in str(caught.value)


def test_the_token_is_not_sent_on_after_a_redirect():
    with RowsServer(ROWS) as second:
        moved = {"Location": f"{second.url}/rows?dataset=d&config=c&split=s"}
        with RowsServer([], faults=[(307, moved, {})]) as first:
            assert fetch(first, limit=2) == ROWS[:2]
    assert first.requests[0][1]["Authorization"] == f"Bearer {TOKEN}"
    assert "Authorization" not in second.requests[0][1]


@pytest.mark.parametrize("limit", [0, 2.5, "40", 10**7])
def test_a_bad_limit_is_refused(limit):
    with RowsServer(ROWS) as server, pytest.raises(InputError, match="limit must be"):
        fetch(server, limit=limit)

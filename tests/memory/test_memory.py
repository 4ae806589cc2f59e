import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evograft.agents.memory import Memory
from evograft.core import secrets
from evograft.core.errors import EvograftError, InputError
from evograft.core.steps import Note
from evograft.storage.folder import MEMORY

TOPICS = [("cat", "kitten"), ("car", "truck"), ("tea", "coffee")]


class Topics:
    """One dimension for each topic. It keeps the texts that it was given."""

    def __init__(self, topics=TOPICS):
        self.topics, self.seen = topics, []

    def __call__(self, texts):
        self.seen += texts
        return [[sum(map(t.split().count, words)) for words in self.topics] for t in texts]


def holding(*texts, path=None, embedder=None):
    memory = Memory(path, embedder=embedder)
    memory.extend(map(Note, texts))
    return memory


def texts(notes):
    return [note.text for note in notes]


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("what is the optimizer?", "The optimizers diverged"),
        ("CAFE", "Meet at the café"),
        ("final", "A \ufb01nal answer"),
        ("学习率", "降低学习率可以稳定训练"),
        ("猫", "うちの猫は白い"),
        ("किताब", "यह किताब है"),
        ("to be or not", "To be or not to be"),
        ('cafe" NOT (x* terms:', "Meet at the café"),
        (" ".join(f"frame{n}" for n in range(5000)) + " diverging", "The optimizers diverged"),
    ],
    ids=lambda text: text[:12],
)
def test_keywords_find_the_one_note(query, wanted):
    others = "The optimizers diverged", "Meet at the café", "A \ufb01nal answer", "वह कुतुब था"
    memory = holding(*others, "率先学好", wanted)
    assert texts(memory.search(query)) == [wanted]


@settings(max_examples=60)
@given(st.text(st.characters() | st.sampled_from('"*() \0\ud800')))
def test_any_text_can_be_a_note_and_a_query(text):
    with holding(f"anchor {text}", "other") as memory:
        memory.search(text)
        assert memory.search(f"{text} anchor")[0].text.startswith("anchor")


def test_without_the_extra_every_search_is_by_keywords():
    memory = holding("a cat", "a kitten", embedder="auto")
    (found,) = memory.search("cat", by="meaning", min_similarity=0.9)
    assert (memory.embedder, found.text, found.similarity) == (None, "a cat", None)
    assert found.score == found.bm25 > 0
    with pytest.raises(InputError, match="`memory` extra"):
        Memory(MEMORY, embedder="some/model")
    assert not Path(MEMORY).exists()


@pytest.mark.parametrize("numpy", [True, False])
def test_rankings_are_fused_by_reciprocal_rank(numpy, monkeypatch):
    if not numpy:
        monkeypatch.setitem(sys.modules, "numpy", None)
    memory = holding("kitten", "cat truck", "tea", embedder=Topics())
    assert [(f.text, f.score, f.similarity, f.bm25 > 0) for f in memory.search("cat")] == [
        ("cat truck", pytest.approx(1 / 61 + 1 / 62), pytest.approx(0.5**0.5), True),
        ("kitten", pytest.approx(1 / 61), 1, False),
        ("tea", pytest.approx(1 / 63), 0, False),
    ]
    assert texts(memory.search("cat", by="meaning", min_similarity=0.3)) == ["kitten", "cat truck"]
    assert texts(memory.search("cat", by="keywords")) == ["cat truck"]
    assert texts(memory.search("cat", 1, min_similarity=0.9)) == ["kitten"]


@pytest.mark.parametrize("by", ["both", "meaning", "keywords"])
def test_a_scope_comes_before_the_cut_and_ties_ignore_the_order_of_adding(by):
    notes = [Note(f"cat {n}", {"user": "a", "kind": "fact"}) for n in range(20)]
    notes += [Note("cat by a truck", {"user": "b", "kind": k}) for k in ("fact", "plan")]
    one, other = Memory(embedder=Topics()), Memory(embedder=Topics())
    one.extend(notes)
    other.extend(reversed(notes))
    scope = {"user": "b", "kind": "fact"}
    assert [found.tags for found in one.search("cat", 2, where=scope, by=by)] == [scope]
    assert one.search("cat", where={"user": "c"}, by=by) == []
    assert one.search("cat", by=by) == other.search("cat", by=by)


def test_notes_are_added_once_updated_and_deleted():
    memory = Memory(embedder=Topics())
    first, second = memory.add("a cat", user="a", x="1"), memory.add("some tea", user="a", x="1")
    assert memory.add("a cat", x="1", user="a") == first != memory.add("a cat", user="b")
    assert Memory().add("a cat", user="a", x="1") == first
    assert memory.search("kitten", 1, where={"user": "a"})[0].id == first
    memory.update(first, "a truck")
    assert [(n.id, n.text) for n in memory.notes(x="1")] == [
        (first, "a truck"),
        (second, "some tea"),
    ]
    assert memory.search("cat", where={"user": "a"}, min_similarity=0.1) == []
    assert memory.search("car", 1)[0].id == memory.add("a truck", user="a", x="1") == first
    assert memory.add("a cat", user="a", x="1") != first
    memory.update(first, "a cat")
    memory.delete(second)
    memory.delete(second)
    assert [(n.id, n.text) for n in memory.notes(user="a")] == [(first, "a cat")]
    assert (len(memory), memory.search("tea", by="keywords")) == (2, [])


def test_vectors_are_saved_and_made_again_for_another_model_of_the_same_name():
    notes = [f"cat {n}" for n in range(10)] + ["truck"]
    with holding(*notes, path=MEMORY, embedder=(first := Topics())) as memory:
        assert first.seen == []
        memory.search("car")
        memory.search("car")
    assert first.seen == [*notes, "car", "car"]
    with Memory(MEMORY, embedder=(same := Topics())) as memory:
        assert texts(memory.search("car", 1)) == ["truck"]
    assert "truck" not in same.seen
    for topics in TOPICS[::-1], TOPICS[:2]:
        with Memory(MEMORY, embedder=Topics(topics)) as memory:
            assert len(memory.search("kitten", 20, min_similarity=0.9)) == 10


def test_a_search_sees_what_another_process_did_with_the_standard_library_alone():
    with holding("a cat", path=MEMORY, embedder=Topics()) as memory:
        (found,) = memory.search("kitten")
        script = (
            f"import sys; sys.path[:0] = {[str(Path(secrets.__file__).parents[2])]}\n"
            f"from evograft.agents.memory import Memory; m = Memory({MEMORY!r})\n"
            f"m.update({found.id!r}, 'a truck'); m.add('cat food')"
        )
        subprocess.run([sys.executable, "-S", "-c", script], check=True)
        assert texts(memory.search("kitten", min_similarity=0.5)) == ["cat food"]


@pytest.mark.parametrize("path", [None, MEMORY])
def test_notes_can_change_while_another_thread_embeds(path):
    began, go_on = threading.Event(), threading.Event()

    def slow(texts):
        began.set()
        assert go_on.wait(10)
        return Topics()(texts)

    with holding("a cat", "a kitten", path=path, embedder=slow) as m, ThreadPoolExecutor() as pool:
        search = pool.submit(m.search, "cat", 1)
        assert began.wait(10)
        m.delete(m.notes()[0].id)
        m.add("a truck")
        go_on.set()
        assert texts(search.result()) == ["a kitten"]


def test_many_can_open_a_new_file_and_write_at_once():
    def work(user):
        with Memory(MEMORY, embedder=Topics()) as memory:
            memory.extend(Note(f"cat {n}", {"user": user}) for n in range(10))
            return {f.tags["user"] for f in memory.search("cat", where={"user": user})}

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, "abcdef")) == [{user} for user in "abcdef"]


def test_secrets_reach_neither_the_file_nor_the_embedder(monkeypatch):
    monkeypatch.setattr(secrets, "_known", [key := "sk0123456789abcdef"])
    with Memory(MEMORY, embedder=(embedder := Topics())) as memory:
        memory.update(memory.add(f"cat {key}", origin=key), f"tea {key}")
        assert texts(memory.search(key)) == ["tea [redacted]"]
    assert key.encode() not in Path(MEMORY).read_bytes() + str(embedder.seen).encode()


@pytest.mark.parametrize(
    ("sql", "message"),
    [("PRAGMA user_version = 2", "Upgrade"), ("PRAGMA application_id = 0", "not a memory")],
)
def test_a_newer_or_foreign_database_is_refused_untouched(sql, message):
    Memory(MEMORY).close()
    with closing(sqlite3.connect(MEMORY)) as db:
        db.execute(sql)
    before = Path(MEMORY).read_bytes()
    with pytest.raises(InputError, match=message):
        Memory(MEMORY)
    assert Path(MEMORY).read_bytes() == before


@pytest.mark.parametrize("content", ["x", "my notes\n" * 100], ids=["a byte", "text"])
def test_a_file_of_text_is_refused_untouched(content):
    Path("notes.md").write_text(content)
    with pytest.raises(InputError, match="a memory"):
        Memory("notes.md")
    assert Path("notes.md").read_text() == content


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.extend([Note("fine"), Note(" ")]), "blank"),
        (lambda m: m.extend(["plain text"]), "Note"),
        (lambda m: m.add("x" * 1_000_001), "limit"),
        (lambda m: m.search("cat", where={"user": None}), "'user' must be a string"),
        (lambda m: m.search("cat", by="keyword"), "Did you mean 'keywords'"),
        (lambda m: m.search("cat", -1), "k must be"),
        (lambda m: m.search("cat", min_similarity=30), "min_similarity"),
        (lambda m: m.update("nothing", "x"), "no note 'nothing'"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    memory = holding("a cat")
    with pytest.raises(InputError, match=message):
        call(memory)
    assert texts(memory.notes()) == ["a cat"]


@pytest.mark.parametrize("reply", [None, [[1.0]], [1.0, 2.0], [[1], [1, 2]], [[float("nan")]] * 2])
def test_an_embedder_with_a_bad_reply_is_named(reply):
    with pytest.raises(InputError, match="one list of finite numbers"):
        holding("a", "b", embedder=lambda texts: reply).search("a")


def test_a_closed_memory_says_so():
    (memory := Memory()).close()
    with pytest.raises(EvograftError, match="closed"):
        memory.add("a cat")

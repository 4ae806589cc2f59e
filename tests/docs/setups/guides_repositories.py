"""A simulated model that counts the words in one pass."""

from contextlib import contextmanager

from tests.docs.setups.guides_programs import rewrite_body

ONE_PASS = """\
    counts = {}
    for word in text.lower().split():
        counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:count]"""


@contextmanager
def set_up(session):
    idea = "Count the words in one pass.\n\nwords.py"
    session.server.answer = lambda prompt: rewrite_body(prompt, ONE_PASS, idea)
    yield

"""A simulated model that knows one pipeline for a column of text."""

from contextlib import contextmanager

from tests.programs.toy import fenced

PIPELINE = """\
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline


def fit_predict(train, target, test):
    words = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5))
    model = make_pipeline(words, LogisticRegression(C=30))
    return model.fit(train["message"], target).predict_proba(test["message"])"""


@contextmanager
def set_up(session):
    session.server.answer = lambda _: f"Learn from parts of words.\n{fenced(PIPELINE)}"
    yield

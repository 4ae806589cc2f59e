from itertools import product

import pytest

from evograft.agents.memory import Memory
from evograft.core.errors import InputError
from evograft.core.steps import Note
from evograft.storage.folder import MEMORY

pytestmark = pytest.mark.slow
FACT, QUESTION = "Peanuts give her a severe allergic reaction", "Which foods are unsafe to eat?"


def test_a_paraphrase_is_found_among_a_thousand_and_is_not_embedded_twice(monkeypatch, capfd):
    from sentence_transformers import SentenceTransformer

    verbs = ["Bought", "Sold", "Painted", "Lost", "Repaired"]
    things = ["bicycle", "piano", "lamp", "laptop", "sofa", "camera", "kayak", "clock"]
    with Memory(MEMORY) as memory:
        memory.get_ready()
        for verb, thing, year in product(verbs, things, range(2000, 2025)):
            memory.add(f"{verb} a {thing} in {year}", user="a")
        memory.add(FACT, user="a")
        memory.add("Raw foods are unsafe to eat", user="b")
        found = memory.search(QUESTION, where={"user": "a"})
        assert (found[0].text, found[0].bm25, len(memory)) == (FACT, 0, 1_002)
        assert found[0].similarity > 2 * found[1].similarity
        assert [each.tags for each in memory.search(FACT, where={"user": "b"})] == [{"user": "b"}]
    assert tuple(capfd.readouterr()) == ("", "")

    seen, encode = [], SentenceTransformer.encode

    def counting(model, texts, **options):
        seen.extend(texts)
        return encode(model, texts, **options)

    monkeypatch.setattr(SentenceTransformer, "encode", counting)
    with Memory(MEMORY) as memory:
        assert memory.search(QUESTION, where={"user": "a"}) == found
    assert len(seen) == 4  # the query, and three notes that show the model to be the same


def test_the_end_of_a_long_query_counts():
    with Memory() as memory:
        memory.extend([Note("The GPU ran out of memory"), Note("A division by zero")])
        frames = '  File "train.py", line 12, in step\n    loss = forward(batch)\n' * 70
        errors = {"CUDA out of memory": "GPU", "ZeroDivisionError: division by zero": "zero"}
        for error, word in errors.items():
            assert word in memory.search(frames + error, by="meaning")[0].text


def test_a_model_that_cannot_be_loaded_names_the_way_out(tmp_path):
    with pytest.raises(InputError, match="--embedder none"):
        Memory(embedder=tmp_path).get_ready()

from hypothesis import given, settings
from hypothesis import strategies as st

from evograft.models.decoding import PrefixTree


def walk(tree, text):
    path = []
    return path, [tree.extend(path, token) for token in text]


def test_a_shared_prefix_is_filled_once_and_outlives_older_tails():
    tree = PrefixTree(4)
    filled = []
    for text in ([1, 2, 3], [1, 2, 4], [1, 2, 5], [1, 2, 4], [1, 2, 3]):
        path, new = walk(tree, text)
        tree.release(path)
        filled.append(sum(new))
    assert filled == [3, 1, 1, 0, 1]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(0, 2), max_size=5), max_size=30))
def test_a_slot_always_holds_the_prefix_that_led_to_it(texts):
    tree, contents, previous = PrefixTree(10), {}, ([], [])
    for text in texts:
        path, new = walk(tree, text)
        contents |= {slot: text[: n + 1] for n, slot in enumerate(path) if new[n]}
        for slots, tokens in (previous, (path, text)):
            assert [contents[slot] for slot in slots] == [
                tokens[: n + 1] for n in range(len(slots))
            ]
        tree.release(previous[0])
        previous = path, text
    assert set(contents) <= set(range(10))

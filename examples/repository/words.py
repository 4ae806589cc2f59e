"""Counts the words of a text."""


def most_common(text, count):
    """Return the commonest words with their counts. Ties are in the order of the alphabet."""
    words = text.lower().split()
    distinct = []
    for word in words:
        if word not in distinct:
            distinct.append(word)
    counted = [(word, words.count(word)) for word in distinct]
    return sorted(counted, key=lambda pair: (-pair[1], pair[0]))[:count]

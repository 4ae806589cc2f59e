"""Blind changes to the value on one line. The value and its comment say what may be tried."""

import ast

OPERATORS = ast.Add, ast.Sub, ast.Mult, ast.Div
LONGEST_FORMULA = 90


def changed(value, comment, random):
    kind, _, listed = comment.partition(": ")
    words = listed.split(", ")
    if kind.endswith("one of"):
        return random.choice([f'"{word}"' for word in words if f'"{word}"' != value])
    if kind.endswith("formula in"):
        while True:
            formula = ast.unparse(_reworked(ast.parse(value, mode="eval").body, words, random))
            if formula != value and len(formula) <= LONGEST_FORMULA:
                return formula
    numbers = ast.literal_eval(value)
    if isinstance(numbers, tuple):
        step = _step(random)
        return repr(tuple(round(random.gauss(number, step), 4) for number in numbers))
    return repr(round(random.gauss(numbers, _step(random)), 4))


def _step(random):
    """From 0.02 to 0.3, evenly in the logarithm."""
    return 0.02 * 15 ** random.random()


def _reworked(node, names, random):
    """One part of the formula is tuned, extended, replaced or cut."""
    binary = isinstance(node, ast.BinOp)
    if binary and random.random() < 0.7:
        side = random.choice(["left", "right"])
        setattr(node, side, _reworked(getattr(node, side), names, random))
        return node
    if isinstance(node, ast.Constant) and random.random() < 0.7:
        return ast.Constant(max(round(node.value * random.lognormvariate(0, 0.5), 2), 0.01))
    if random.random() < 0.6:
        return ast.BinOp(node, random.choice(OPERATORS)(), _leaf(names, random))
    if not binary:
        return _leaf(names, random)
    other = ast.BinOp(node.left, random.choice(OPERATORS)(), node.right)
    return random.choice([node.left, node.right, other])


def _leaf(names, random):
    if random.random() < 0.25:
        return ast.Constant(round(random.uniform(0.2, 3), 2))
    return ast.Name(random.choice(names))

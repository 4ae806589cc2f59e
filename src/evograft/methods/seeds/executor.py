import ast


def outputs(program: str, inputs: list[str]) -> list[str]:
    """What `f` returns for each list of literal arguments. Each call has the program afresh."""
    found = []
    for given in inputs:
        names: dict[str, object] = {}
        exec(program, names)
        found.append(repr(names["f"](*ast.literal_eval(f"[{given}]"))))  # type: ignore[operator]
    return found

"""A program that compares pairs of LaTeX expressions with `math-verify`, one pair to a line.

It imports nothing of evograft. The kernel ends it if one comparison takes too long, which no
timeout inside Python can do to a computation such as 9^9^9^9.
"""

import json
import logging
import re
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

CPU_SECONDS = 3
MEMORY_BYTES = 2 << 30


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the run decides when to stop
    logging.disable()
    from math_verify import LatexExtractionConfig, parse, verify
    from sympy.parsing import sympy_parser

    parse_python = sympy_parser.parse_expr

    def parse_atom(text: str, *arguments: Any, **options: Any) -> Any:
        """SymPy passes any text that it is given to `eval`, so allow only a numeral or a name."""
        if not re.fullmatch(r"[-+\d\s.eE/]+|[A-Za-z]\w*", text):
            raise ValueError(text)
        return parse_python(text, *arguments, **options)

    sympy_parser.parse_expr = parse_atom
    with suppress(ValueError, OSError):  # macOS does not enforce this limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))

    def read(latex: str) -> Any:
        return parse(rf"$\boxed{{{latex}}}$", [LatexExtractionConfig()], parsing_timeout=0)

    read("x^2")  # the parser's first use is slow, and should not count against a comparison
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        gold, answer = map(read, json.loads(line))
        print(int(verify(gold, answer, timeout_seconds=0)), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()

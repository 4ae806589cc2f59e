import ast
import contextlib
import io


def python(code: str) -> str:
    """Run Python code. You see what it prints, and the value of its last line."""
    body, printed = ast.parse(code).body, io.StringIO()
    last = body[-1] if body else None
    names: dict[str, object] = {}
    with contextlib.redirect_stdout(printed):
        statements = body[:-1] if isinstance(last, ast.Expr) else body
        exec(compile(ast.Module(statements, []), "<code>", "exec"), names)
        if isinstance(last, ast.Expr):
            value = eval(compile(ast.Expression(last.value), "<code>", "eval"), names)
            print("" if value is None else value)
    return printed.getvalue().strip()

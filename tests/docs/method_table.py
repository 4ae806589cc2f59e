"""Writes the tables of docs/reference/methods.md: python -m tests.docs.method_table"""

from evograft.methods.registry import METHODS, get_method
from tests.docs.pages import ROOT

PAGE = ROOT / "docs/reference/methods.md"
MARK = "<!-- Generated: python -m tests.docs.method_table -->\n"
SECTIONS = {
    "prompts": "[Prompts](prompt-methods.md)",
    "agents": "[Agents](agent-methods.md)",
    "weights": "[Weights](weight-methods.md)",
    "programs": "[Programs](program-methods.md)",
}


def render():
    """Returns the page's own introduction, and a table for each package of methods."""
    rows = {package: [] for package in SECTIONS}
    for name, module in METHODS.items():
        package = "prompts" if name == "default" else module.partition(".")[0]
        rows[package].append(f"| `{name}` | {get_method(name).pick_when} |\n")
    tables = (
        f"\n## {title}\n\n| Method | Pick it when |\n|---|---|\n{''.join(rows[package])}"
        for package, title in SECTIONS.items()
    )
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(render())

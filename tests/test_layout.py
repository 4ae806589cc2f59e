"""Rules about the source that the linters do not check."""

import ast
import re
from collections import Counter
from pathlib import Path

import evograft

ROOT = Path(evograft.__file__).parent
TREES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(file.read_text())
    )
    for file in ROOT.rglob("*.py")
}
NODES = {module: [*ast.walk(tree)] for module, tree in TREES.items()}
CLASSES = Counter(
    node.name.lstrip("_")
    for nodes in NODES.values()
    for node in nodes
    if isinstance(node, ast.ClassDef)
)


def test_no_class_name_means_two_things():
    assert [name for name, count in CLASSES.items() if count > 1] == []


def test_no_two_files_import_each_other():
    imports = {
        (module, inner if (inner := f"{node.module}.{each.name}") in TREES else node.module)
        for module, nodes in NODES.items()
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for each in node.names
    }
    assert {pair for pair in imports if pair[::-1] in imports} == set()


def test_the_architecture_names_only_files_and_classes_that_exist():
    page = (Path(__file__).parents[1] / "docs/extending/architecture.md").read_text()
    aliases = {"Operator", "Solver"}
    assert {*re.findall(r"`([A-Z][a-z]\w+)`", page)} - aliases - CLASSES.keys() == set()
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", page)
    assert [path for path in paths if not (ROOT / path).exists()] == []

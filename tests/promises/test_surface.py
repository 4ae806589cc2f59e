"""A program that was written against one release works in every later one."""

import ast

import evograft
from tests.docs.pages import PAGES, read_python
from tests.promises.surface import MODULES, PINNED, surface

EXAMPLES = ast.parse("\n".join(b for page in PAGES for b in read_python(page)))


def test_signatures_settings_flags_and_json_fields_are_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


def test_each_top_level_name_is_used_by_an_example_in_the_manual():
    used = {node.id for node in ast.walk(EXAMPLES) if isinstance(node, ast.Name)}
    assert len(evograft.__all__) <= 60
    assert not {*evograft.__all__} - used


def test_the_manual_imports_only_public_names():
    for node in ast.walk(EXAMPLES):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("evograft"):
            assert node.module in MODULES
            public = __import__(node.module, fromlist=["__all__"]).__all__
            assert {each.name for each in node.names} <= {*public}

"""Run these with `python -m unittest discover tests`."""

import unittest

from tools import TOOLS, call_tool, describe_tool


class ToolsTest(unittest.TestCase):
    def test_the_shell_gives_the_output_and_the_status(self):
        assert call_tool("shell", {"command": "echo hi; exit 3"}) == "hi\n[exit status 3]"

    def test_every_tool_has_a_description(self):
        assert all(describe_tool(each)["function"]["description"] for each in TOOLS)

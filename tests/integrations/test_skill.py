"""The Agent Skill teaches commands, flags and JSON fields that exist, in an order that works."""

import json
import re
import shlex
import shutil
import time
from pathlib import Path

import pytest
import skills_ref

from evograft.cli.app import app
from evograft.cli.install import SKILL
from evograft.storage.folder import is_running
from tests.docs import model
from tests.docs.pages import ROOT, read_commands

TEXT = (SKILL / "SKILL.md").read_text()


def test_the_skill_is_valid_and_teaches_only_real_commands_and_flags(cli):
    assert Path(cli("mcp", "--skill").out.strip()) == SKILL
    assert skills_ref.validate(SKILL) == []
    examples = [*re.findall(r"^ *evograft (.+)", TEXT, re.M), *re.findall("`evograft (.+?)`", TEXT)]
    assert len(examples) > 10
    for verb, *given in map(shlex.split, examples):
        app.commands[verb].make_context(verb, given)
    flags = {flag for each in app.commands.values() for p in each.params for flag in p.opts}
    assert set(re.findall(r"--[a-z][a-z-]+", TEXT)) <= flags | {"--help"}


@pytest.mark.slow
def test_the_skills_steps_improve_a_prompt(cli, server):
    server.answer, replies, run_dir = model.answer, {}, ""
    shutil.copy(ROOT / "examples/messages.csv", "cases.csv")
    shutil.copy(ROOT / "examples/prompt.md", "prompt.md")
    set_up = re.search("`(evograft init cases.csv .+?)`", TEXT)[1]
    for line in [set_up, *(each.line for each in read_commands(SKILL / "SKILL.md"))]:
        _, verb, *given = (run_dir if word == "RUN" else word for word in shlex.split(line))
        printed = cli(verb, *given).out
        if "--json" in given:
            replies[verb] = json.loads(printed)
        if "--detach" in given:
            run_dir = replies[verb]["run_dir"]
            while is_running(Path(run_dir)):
                time.sleep(0.05)
    status = replies["status"]
    assert (status["state"], status["verdict"], status["fault"]) == ("finished", "improved", None)
    for field in ("baseline_reward", "final_reward", "gain_interval", "usage"):
        assert f"`{field}`" in TEXT and field in status
    assert all(rule in Path("prompt.md").read_text() for _, rule in model.MISTAKES.values())

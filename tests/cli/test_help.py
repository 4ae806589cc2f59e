"""The commands' help is the reference, so the manual's page of options is written from it."""

import shlex

import click
import pytest

from evograft.cli.app import app
from tests.docs import options


def test_the_page_of_options_is_current():
    assert options.PAGE.read_text() == options.render(), "Run `python -m tests.docs.options`."


def test_every_option_has_help_and_no_commands_line_is_cut(cli):
    flags = [
        p for each in app.commands.values() for p in each.params if isinstance(p, click.Option)
    ]
    assert [each.name for each in flags if not each.help.endswith((".", '."'))] == []
    assert "..." not in cli("--help").out.partition("Commands:")[2]


def test_resume_shows_no_default_since_a_flag_keeps_its_saved_value(cli):
    assert "Default:" in cli("evolve", "--help").out
    assert "Default:" not in cli("resume", "--help").out


@pytest.mark.parametrize("name", options.RUNS)
def test_the_example_in_a_commands_help_is_valid(cli, name):
    example = cli(name, "--help").out.partition("Example:")[2].replace("\\\n", "")
    program, verb, *arguments = shlex.split(example)
    assert (program, verb) == ("evograft", name)
    assert app.commands[name].make_context(name, arguments).params["max_cost"] == 2

"""A learner trains the model behind an app that it runs as a command."""

import json
import sys
from pathlib import Path

import pytest

from evograft.demos import tiny_sums
from tests.apps.test_gateway import CLIENT
from tests.training.classroom import as_file, orders

pytestmark = pytest.mark.slow

APP = """
question = sys.stdin.read()
ask("What is 1 plus 1?", model="gpt-large", temperature=0)
print(ask(question, model="gpt-large", temperature=0).split()[-1])
"""


def flags(method):
    Path("app.py").write_text(CLIENT + APP)
    given = f"evolve {as_file(tiny_sums.tasks())} --method {method} --score number --run-dir run"
    given += f" --model local:{tiny_sums.folder()} --reply-tokens 8 --max-calls 3000"
    return [*given.split(), "--run-cmd", f"{sys.executable} -S app.py"]


def test_grpo_learns_from_every_call_of_an_app(cli):
    settings = "--setting updates=8 --setting learning_rate=0.006 --setting validation=12"
    result = json.loads(cli(*flags("grpo"), *settings.split(), "--lockstep", "--json").out)
    assert result["verdict"] == "improved"
    _, examples = orders("run")[0]
    first, second = examples[::2], examples[1::2]
    assert len(examples) == 2 * 32
    assert {each.chat[0]["content"] for each in first} == {"What is 1 plus 1?"}
    assert [each.advantage for each in first] == [each.advantage for each in second]
    assert len({each.reply for each in first}) > 1  # though the app asks for temperature 0
    cli("apply", "run", "--to", "adapter")
    assert Path("adapter/adapter_model.safetensors").exists()


def test_a_learner_that_writes_its_own_chats_refuses_a_command(cli):
    assert "grpo or ttrl" in " ".join(cli(*flags("supervised"), status=2).err.split())

import asyncio
import json
from pathlib import Path

import pytest

from evograft.integrations.openevolve import Config, LLMModelConfig, OpenEvolve, run_evolution
from tests import servers
from tests.programs import toy
from tests.servers import ModelServer

pytestmark = pytest.mark.thorough

START = "y = 0\n# EVOLVE-BLOCK-START\nx = 0\n# EVOLVE-BLOCK-END\n"
EVALUATOR = """\
import runpy

from helper import HINT
from openevolve import Config, OpenEvolve
from openevolve.evaluation_result import EvaluationResult

def evaluate(path):
    found = runpy.run_path(path)
    metrics = {"combined_score": found["x"] + found["y"], "label": "fine", "error": "none"}
    return EvaluationResult(metrics=metrics, artifacts={"hint": HINT, "raw": b"some bytes"})
"""
CONFIG = """\
max_iterations: 2
checkpoint_interval: 10
made_up: 1
llm:
  api_base: {url}
  api_key: ${{PROJECT_KEY}}
  retry_delay: 0
  temperature: 3e-1
  models:
    - name: first
      max_tokens: 99
prompt:
  system_message: Be bold.
"""
FILES = "program", "project/initial_program.py", "project/evaluator.py"
RUN = *FILES, "-c", "project/config.yaml"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("PROJECT_KEY", "key-of-this-project")
    with ModelServer(toy.add_one) as server:
        toy.project(
            initial_program_py=START,
            evaluator_py=EVALUATOR,
            helper_py="HINT = 'a larger x'",
            config_yaml=CONFIG.format(url=server.url),
        )
        yield server


def configure(text):
    with Path("project/config.yaml").open("a") as config:
        config.write(text)


def info(output="project/openevolve_output"):
    return json.loads(Path(output, "best/best_program_info.json").read_text())


def test_a_project_runs_unchanged_and_goes_on_from_its_checkpoint(cli, server):
    printed = cli(*RUN)
    assert printed.err.count("no effect here: checkpoint_interval, made_up.") == 1
    first = server.requests[0]
    assert first.headers["authorization"] == "Bearer key-of-this-project"
    assert {"model": "first", "max_tokens": 99, "temperature": 0.3}.items() <= first.body.items()
    assert all(text in first.prompt for text in ("Be bold.", "a larger x", "some bytes", "SEARCH"))
    score = info()["metrics"]["combined_score"]
    assert f"x = {score:.0f}" in Path("project/openevolve_output/best/best_program.py").read_text()
    assert info().keys() == {
        "id", "generation", "iteration", "timestamp", "parent_id", "metrics", "language", "saved_at"
    }  # fmt: skip
    assert (info()["generation"], info()["language"], info()["metrics"]["label"]) == (
        score,
        "python",
        "fine",
    )
    (run,) = Path("project/openevolve_output").glob("run-*")
    assert json.loads(cli(*RUN, "--checkpoint", run, "-i", 3, "--json").out)["iterations"] == 5
    assert len(server.requests) == 5
    assert b"key-of-this-project" not in (run / "journal.sqlite").read_bytes()


def test_flags_override_every_model_and_no_iterations_evaluates_the_seed(cli, server):
    cli(*RUN, "-i", 0, "-o", "out")
    assert (info("out")["iteration"], info("out")["parent_id"], server.requests) == (0, None, [])
    with ModelServer(toy.counting()) as other:
        models = "--primary-model", "a", "--secondary-model", "b", "--api-base", other.url
        assert cli(*RUN, *models, "-i", 30, "-l", "ERROR").err.count("\n") == 1
    names = [request.body["model"] for request in other.requests]
    assert names.count("a") > names.count("b") > 0 == names.count("first") == len(server.requests)


@pytest.mark.parametrize("enforced", [False, True])
def test_blocks_are_enforced_only_if_the_config_says_so(cli, server, enforced):
    configure(f"enforce_evolve_blocks: {enforced}\n")
    server.answer = lambda _: toy.fenced(START.replace("y = 0", "y = 5"))
    outcomes = json.loads(cli(*RUN, "-i", 1, "--json").out)["outcomes"]
    assert outcomes == {"frozen_text" if enforced else "committed": 1}


def test_the_status_is_1_when_every_call_fails(cli, server):
    server.answer = lambda _: servers.SERVER_ERROR
    assert "failed" in cli(*RUN, status=1).err
    assert len(server.requests) == 3 * 4  # each call's own three retries, and no more


@pytest.mark.parametrize(
    ("config", "evaluator", "metrics"),
    [
        (
            "database: {feature_dimensions: [size]}",
            "evaluate = lambda _: dict(a=1, score=2, size=90, ok=True, bad=float('nan'))",
            {"a": 1, "score": 2, "size": 90, "ok": True, "bad": "NaN"},
        ),
        (
            "evaluator: {cascade_thresholds: [0.1]}",
            "evaluate_stage1 = lambda _: dict(combined_score=0.2, ran=True, error=0)\n"
            "evaluate_stage2 = lambda _: dict(combined_score=0.9)\n"
            "evaluate_stage3 = evaluate = lambda _: dict(combined_score=5)",
            {"combined_score": 0.9, "ran": 1},
        ),
        (
            "evaluator: {cascade_evaluation: false}",
            "evaluate_stage1 = lambda _: 1 / 0\nevaluate = lambda _: dict(combined_score=5)",
            {"combined_score": 5},
        ),
        (
            "",
            "evaluate_stage1 = lambda _: dict(combined_score=0.5)\n"
            "evaluate_stage2 = lambda _: 1 / 0",
            {"combined_score": 0.5, "stage2_passed": 0},
        ),
        (
            "evaluator: {use_llm_feedback: true}",
            "evaluate = lambda _: dict(combined_score=1)",
            {"combined_score": pytest.approx(0.7 + 0.3 * 0.5), "llm_readability": 0.05},
        ),
    ],
)
def test_the_evaluators_contract(cli, server, config, evaluator, metrics):
    configure(config)
    toy.project(evaluator_py=evaluator)
    server.answer = lambda _: 'Well: {"readability": 0.5}'
    result = json.loads(cli(*RUN, "-i", 0, "--json").out)
    assert info()["metrics"] == metrics
    assert result["final_reward"] == metrics.get("combined_score", 1.5)


def test_an_error_that_the_evaluator_reports_with_a_score_is_shown(cli, server):
    toy.project(evaluator_py="evaluate = lambda _: dict(combined_score=0, error='No torch here')")
    printed = cli(*RUN, "-i", 3)
    assert "No torch here" in printed.err
    assert "No torch here" in printed.out


def test_without_a_cascade_an_exception_is_retried(cli, server):
    configure("evaluator: {cascade_evaluation: false, max_retries: 2}")
    (tally := Path("tally").resolve()).write_text("")
    toy.project(
        evaluator_py=f"def evaluate(_):\n    open('{tally}', 'ab', 0).write(b'.')\n    1 / 0"
    )
    cli(*RUN, "-i", 0, "--allow-write", tally)
    assert len(tally.read_text()) == 2 * 3  # in the search, and afresh


@pytest.mark.parametrize(
    ("patience", "threshold", "reason"), [(2, 100, "patience"), (0, 2, "target_score")]
)
def test_early_stopping(cli, server, patience, threshold, reason):
    configure(f"early_stopping_patience: {patience}\nconvergence_threshold: {threshold}\n")
    server.answer = toy.counting()
    toy.project(evaluator_py=toy.EVALUATOR)
    result = json.loads(cli(*RUN, "-i", 50, "--json").out)
    assert result["stop_reason"] == reason
    assert result["iterations"] < 5


def test_artifacts_can_be_switched_off_and_the_system_message_may_be_a_template(
    cli, server, monkeypatch
):
    monkeypatch.setenv("ENABLE_ARTIFACTS", "false")
    configure("  template_dir: templates\n")
    Path("project/templates").mkdir()
    Path("project/templates/Be bold..txt").write_text("From the template.")
    cli(*RUN, "-i", 1)
    assert "From the template." in server.requests[0].prompt
    assert "a larger x" not in server.requests[0].prompt


def test_a_key_in_the_config_is_hidden_from_candidates(cli, server):
    config = Path("project/config.yaml")
    config.write_text(config.read_text().replace("${PROJECT_KEY}", "written-in-the-file"))
    server.answer = lambda _: toy.fenced("y = 0; x = len(open('config.yaml').read())")
    assert json.loads(cli(*RUN, "-i", 1, "--json").out)["outcomes"] == {"failed": 1}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("database: {num_islands: many}", "database.num_islands must be a whole number"),
        ("database: {exploration_ratio: 20}", "exploration_ratio must be a number from 0 to 1"),
        ("evaluator: [1]", "evaluator must be a section"),
        ("llm: {api_key: '${NOT_SET}', primary_model: a}", "NOT_SET, which is not set"),
        ("llm: {}", "No model is named"),
        ("a: b: c", "not valid YAML: line 14"),
    ],
)
def test_a_bad_config_is_named(cli, server, text, said):
    configure(text)
    assert said in cli(*RUN, status=2).err


def test_run_evolution_takes_paths_or_code(server):
    with pytest.warns(UserWarning, match="made_up"):
        done = run_evolution(*FILES[1:], "project/config.yaml", iterations=1, output_dir="out")
    assert (done.best_score, done.metrics, done.output_dir) == (1, {"combined_score": 1}, "out")
    assert done.best_code == Path("out/best/best_program.py").read_text()
    config = {"llm": {"primary_model": "a", "api_base": server.url}, "max_iterations": 1}
    assert run_evolution(["x = 4"], toy.EVALUATOR, config).best_code == "x = 5"


def test_leaving_out_a_cap_never_lifts_it(cli, server):
    configure("max_iterations: 20\n")
    cli(*RUN, "--run-dir", "run", "--max-calls", 3)
    for again in ((*RUN, "--run-dir", "run"), ("resume", "run"), (*RUN, "--checkpoint", "run")):
        cli(*again)
        assert len(server.requests) == 3


def test_max_retries_and_file_suffix_work_without_a_warning(cli, server):
    configure("file_suffix: .cu\nevaluator: {max_retries: 1}")
    (tally := Path("tally").resolve()).write_text("")
    toy.project(
        evaluator_py=f"""\
def evaluate(path):
    open('{tally}', 'ab', 0).write(b'.')
    assert len(open('{tally}').read()) % 2 == 0
    return dict(combined_score=path.endswith('.cu') * len(open(path).read()))"""
    )
    printed = cli(*RUN, "-i", 0, "--allow-write", tally)
    assert "no effect here: checkpoint_interval, made_up." in printed.err
    assert info()["metrics"] == {"combined_score": len(START)}


def templates(**texts):
    configure("  template_dir: templates\n")
    Path("project/templates").mkdir()
    for name, text in texts.items():
        Path("project/templates", f"{name}.txt").write_text(text)


def test_a_project_has_its_own_templates_and_form_of_edits(cli, server):
    templates(
        diff_user="{tone} {{{language}}} {fitness_score}\n{metrics}\n{artifacts}\n"
        "{evolution_history}\n{current_program}",
        previous_attempt="Try {attempt_number} gave {outcome}",
        evaluation="Judge this: {current_program}",
    )
    configure("  template_variations: {tone: [Hello]}\n")
    configure("diff_pattern: '<old>(.*?)</old>\\s*<new>(.*?)</new>'\n")
    configure("database: {num_islands: 1}\nevaluator: {use_llm_feedback: true}")
    edits = iter(["<old>x = 9</old><new></new>"] * 2 + ["<old>x = 0</old>\n<new>x = 5</new>"])
    server.answer = lambda prompt: '{"taste": 0}' if "Judge this: y = 0" in prompt else next(edits)
    assert "no effect here: checkpoint_interval, made_up." in cli(*RUN, "-i", 2).err
    asked = [
        each.body["messages"][1]["content"] for each in server.requests if "Hello" in each.prompt
    ]
    assert asked[0].startswith("Hello {python} 0.0000\n- combined_score: 0.0000\n")
    assert asked[0].endswith(START.strip()) and "a larger x" in asked[0]
    assert "Try 1 gave rejected" in asked[-1]
    assert "x = 5" in Path("project/openevolve_output/best/best_program.py").read_text()


def test_a_template_for_one_part_is_used_within_our_request(cli, server):
    templates(top_program="Rival {program_number} scores {score}")
    server.answer = toy.counting()
    toy.project(evaluator_py=toy.EVALUATOR)
    configure("database: {num_islands: 1}")
    cli(*RUN, "-i", 4)
    assert "Rival 1 scores" in server.requests[-1].prompt and "SEARCH" in server.requests[-1].prompt


@pytest.mark.parametrize(
    ("template", "config", "said"),
    [
        ("{made_up}", "", "diff_user.txt cannot be filled: 'made_up'"),
        ("{", "", "for plain braces"),
        ("", "diff_pattern: '('", "not a regular expression"),
        ("", "diff_pattern: '(.*)'", "two groups"),
        ("", "  template_dir: nowhere", "nowhere, which is not a folder"),
        ("", "file_suffix: ../x", "must be an extension"),
    ],
)
def test_a_bad_template_or_pattern_is_refused_with_no_call(cli, server, template, config, said):
    templates(diff_user=template)
    configure(config)
    assert said in cli(*RUN, status=2).err and not server.requests


def test_the_class_runs_a_config_and_goes_on_from_its_checkpoint(server):
    config = Config()
    config.llm.models.append(LLMModelConfig(name="a", api_base=server.url))
    config.database.num_islands, config.max_iterations = 1, 1
    server.answer = toy.counting()
    project = OpenEvolve(FILES[1], toy.EVALUATOR, config, output_dir="out")
    best = asyncio.run(project.run())
    assert (best.code.strip(), best.metrics, best.generation) == ("x = 1", {"combined_score": 1}, 1)
    assert asyncio.run(project.run(2, checkpoint_path="out")).result.iterations == 3
    assert asyncio.run(project.run(50, target_score=4)).result.stop_reason == "target_score"


def test_a_script_and_its_evaluator_read_the_yaml_file_as_a_config(server):
    toy.project(
        evaluator_py="from openevolve import Config\n"
        "evaluate = lambda _: dict(combined_score=Config.from_yaml('config.yaml').max_iterations)"
    )
    project = OpenEvolve(*FILES[1:], Config.from_yaml("project/config.yaml"))
    with pytest.warns(UserWarning, match="here: checkpoint_interval, made_up.$"):
        assert asyncio.run(project.run(0)).metrics == {"combined_score": 2}

"""Assembles a run from its config. Every interface starts its runs through `build`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from evograft.build.audit import build_audit
from evograft.build.eval import build_eval_run
from evograft.build.tasks import build_task_run
from evograft.config import EvalRunConfig, ProgramRunConfig, TaskRunConfig, check_function
from evograft.core.secrets import remember_env_secrets
from evograft.engine.run import Run
from evograft.storage.folder import new_run_dir, require_git


def build(
    config: TaskRunConfig | ProgramRunConfig,
    *,
    notify: Callable[[str], None] | None = None,
    load_models: bool = True,
) -> Run:
    """Check a config and return a run that is ready to execute. Nothing is spent or written.

    `notify` is told what was inferred, as soon as it is known; without it, those lines open the
    run's plan. Local models are loaded last, so that a typo is not reported after a download.
    """
    config.check()
    if config.on_event is not None:
        check_function("on_event", config.on_event, "event")
    require_git()
    remember_env_secrets(os.environ)
    if config.run_dir is None:
        config = replace(config, run_dir=new_run_dir(is_eval=isinstance(config, EvalRunConfig)))
    notices: list[str] = []
    if isinstance(config, EvalRunConfig):
        run = build_eval_run(config, notify or notices.append, load_models)
    elif isinstance(config, TaskRunConfig):
        assemble = build_audit if config.is_audit else build_task_run
        run = assemble(config, notify or notices.append, load_models)
    else:
        from evograft.build.programs import build_program_run  # a run on tasks needs none of it

        run = build_program_run(config, notify or notices.append, load_models)
    run = replace(run, plan="\n".join([*notices, run.plan]))
    if config.demo_caveat:
        split = replace(run.split, earlier=None)
        run = replace(run, caveats=[config.demo_caveat, *run.caveats], split=split)
    return run

"""`evograft init` and `evograft doctor`."""

from pathlib import Path

import click

from evograft.cli.flags import SPEC, flag
from evograft.cli.output import PATH, json_flag, put, put_json


@click.command()
@flag("model", "SPEC", f"{SPEC} It is sent one tiny request.")
@flag("config", "FILE", "Settings, in place of evograft.toml.", type=PATH)
@json_flag
def doctor(model: str | None, config: Path | None, as_json: bool) -> int:
    """Check git, the sandbox, the extras, the settings and the model.

    It exits with 1 only for what would stop a run.
    """
    from evograft.cli.doctor_checks import checkup

    checks = []
    for check in checkup(model, config):
        checks.append(check)
        if not as_json:
            lead = f"\n{'':<20}Fix: " if check.status == "problem" else " "
            put(f"{check.status:<9}{check.name:<11}{check.detail}{lead}{check.fix}".rstrip())
    ready = all(check.status != "problem" for check in checks)
    if as_json:
        put_json({"ok": ready, "checks": checks})
    else:
        put("\nNothing here would stop a run." if ready else "\nA run would stop at each problem.")
    return 0 if ready else 1

"""What a model is shown of a prompt or folder, to draft cases from."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath

from evograft.cli.flags.config import NAME
from evograft.cli.output import say
from evograft.cli.setup.template import Project
from evograft.core.errors import InputError
from evograft.core.secrets import redact, remember_secrets_in
from evograft.core.text import counted, one_line, trimmed
from evograft.dataloader.files import EXTENSIONS
from evograft.dataloader.source import read_source

MAX_CHARS = 40_000
FILE_CHARS = 20_000
_DATA = (*EXTENSIONS, ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties", ".lock")
_SECRET_FILE = re.compile(
    r"secret|credential|passw|(^|[\W_])(keys?|tokens?|env|pem|id_(rsa|ed25519|ecdsa))($|[\W_])",
    re.I,
)
# The keys in the environment are known, and redacted. These are the looks of the others.
_SECRET_TEXT = re.compile(
    r"""-----BEGIN[A-Z ]*PRIVATE\ KEY-----.*?(?:-----END[A-Z ]*-----|\Z)
    | \b(?:sk-|gh[pousr]_|github_pat_|hf_|xox[a-z]-|AKIA|AIza)[\w-]{16,}
    | (?i:(?:key|token|secret|password)["']?\s{0,9}[:=]\s{0,9}["']?|bearer\ )[^\s"']{8,}
    | (?<=://)[^\s/:@]{1,200}:[^\s/@]{1,200}(?=@)""",
    re.VERBOSE | re.DOTALL,
)


def material_of(project: Project) -> str:
    remember_secrets_in(os.environ)
    texts = {"goal": project.goal} if project.goal else {}
    if project.start_path:
        texts |= _files(project.start_path)
    elif project.start:
        texts["prompt"] = project.start
    sections, room = {}, MAX_CHARS
    for name, text in texts.items():
        shown = trimmed(_SECRET_TEXT.sub("[redacted]", redact(text)), FILE_CHARS)
        section = f"<description of={name!a}>\n{shown}\n</description>"
        if text.strip() and len(section) <= room:
            sections[name], room = section, room - len(section)
    if not sections:
        raise InputError("There is no text to draft cases from. Describe the job with --goal.")
    left_out = len(texts) - len(sections)
    more = f", but not {counted(left_out, 'other file')}" if left_out else ""
    say(f"The model is shown: {one_line(', '.join(sections), 400)}{more}.")
    return "\n\n".join(sections.values())


def _files(path: Path) -> dict[str, str]:
    """Instructions first. Settings and data are left out, since that is where keys are kept."""
    source = read_source(path, (), [Path(NAME)])
    if not source.is_folder:
        if path.name.startswith(".") or _SECRET_FILE.search(path.name):
            raise InputError(f"{path} is named like a file of keys, so it is not sent. Rename it.")
        return dict(source.texts)
    names = [
        name
        for name in source.texts
        if PurePosixPath(name).suffix.lower() not in _DATA and not _SECRET_FILE.search(name)
    ]
    names.sort(key=lambda name: (name != "SKILL.md", not name.endswith(".md")))
    return {name: source.texts[name] for name in names}

"""Builds requests from an OpenEvolve project's templates, and reads edits by its `diff_pattern`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from evograft.core.artifact import Artifact, Diff
from evograft.core.chat import Message
from evograft.core.errors import InputError
from evograft.core.parsing import split_reasoning
from evograft.core.protocols import OperatorContext
from evograft.core.steps import ADVICE, Step
from evograft.dataloader import read_text
from evograft.operators.programs import ProgramWriter, fence_language
from evograft.search.archive import EDIT, REPAIR, REWRITE
from evograft.strategies.program import DIVIDER, REPLACE, SEARCH

MAX_TEMPLATE_CHARS = 500_000
_USER = (
    "metrics fitness_score feature_coords feature_dimensions improvement_areas evolution_history "
    "current_program language artifacts"
)
_PROGRAM = "program_number score language program_snippet"
_PLACEHOLDERS = {
    "diff_user": _USER,
    "full_rewrite_user": _USER,
    "evolution_history": "previous_attempts top_programs inspirations_section",
    "previous_attempt": "attempt_number changes performance outcome",
    "top_program": f"{_PROGRAM} key_features",
    "inspirations_section": "inspiration_programs",
    "inspiration_program": f"{_PROGRAM} program_type unique_features",
    "evaluation": "current_program",
}
_CODE = "```{language}\n{program_snippet}\n```"
_DEFAULTS = {
    "user": "{evolution_history}\n\n# Metrics of the current program\n{metrics}\n{artifacts}\n\n"
    "# The current program\n```{language}\n{current_program}\n```",
    "evolution_history": "{previous_attempts}\n\n{top_programs}\n\n{inspirations_section}",
    "previous_attempt": "Already tried: {changes} -> {outcome}",
    "top_program": f"# Another program\n{{key_features}}\n{_CODE}",
    "inspirations_section": "{inspiration_programs}",
    "inspiration_program": f"# Another program\n{{unique_features}}\n{_CODE}",
}
_METRIC = re.compile(r"(?:^|, )(.+?) = (-?\d[\d.e+-]*)")


@dataclass(frozen=True)
class PromptTemplates:
    """A project's own templates by name, and the texts from which each variation is drawn."""

    texts: Mapping[str, str] = field(default_factory=dict)
    variations: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, variations: Mapping[str, Sequence[Any]]) -> PromptTemplates:
        """Read the templates in a folder, and refuse one that could not be filled."""
        texts = {}
        for name, placeholders in _PLACEHOLDERS.items():
            if not (file := folder / f"{name}.txt").is_file():
                continue
            if len(text := read_text(file)) > MAX_TEMPLATE_CHARS:
                raise InputError(f"{file} is past the limit of {MAX_TEMPLATE_CHARS:,} characters.")
            known = [*placeholders.split(), *(variations if name != "evaluation" else ())]
            try:
                text.format_map(dict.fromkeys(known, ""))
            except (LookupError, ValueError, AttributeError, TypeError) as error:
                raise InputError(
                    f"{file} cannot be filled: {error}. Its placeholders are "
                    f"{', '.join(map(str, known))}. Write {{{{ and }}}} for plain braces."
                ) from None
            texts[name] = text
        return cls(texts, variations)


def compile_diff_pattern(pattern: str | None) -> re.Pattern[str] | None:
    """Return None for the usual SEARCH/REPLACE form, which is read in any case."""
    if pattern is None or all(marker in pattern for marker in (SEARCH, DIVIDER, REPLACE)):
        return None
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"diff_pattern is not a regular expression: {error}.") from None
    if compiled.groups != 2:
        raise InputError("diff_pattern needs two groups: the lines to find, and their replacement.")
    return compiled


@dataclass(frozen=True)
class TemplateWriter(ProgramWriter):
    """A `ProgramWriter` that uses a project's templates and its form of edits, if it has any."""

    templates: PromptTemplates = field(default_factory=PromptTemplates)
    diff_pattern: re.Pattern[str] | None = None
    language: str = ""
    features: Sequence[str] = ()

    def parse_diff(self, artifact: Artifact, reply: str) -> Diff:
        def standardise(edit: re.Match[str]) -> str:
            old, new = (text.strip("\n") for text in edit.groups(""))
            return "\n".join(["", SEARCH, old, DIVIDER, *[new] * bool(new), REPLACE, ""])

        if self.diff_pattern:
            reply = self.diff_pattern.sub(standardise, split_reasoning(reply)[0])
        return super().parse_diff(artifact, reply)

    async def _build_messages(
        self, step: Step, context: OperatorContext, request: str, *rest: Any, **options: Any
    ) -> list[Message]:
        messages = await super()._build_messages(step, context, request, *rest, **options)
        name = "full_rewrite_user" if step.inputs.get("whole") else "diff_user"
        given = self.templates.texts.keys()
        is_custom = name in given or not given.isdisjoint(_DEFAULTS)
        if not is_custom or self.program.is_folder or step.operator not in (EDIT, REWRITE, REPAIR):
            return messages
        parts = [self._fill(name, step, Random(context.seed)), request * (name not in given)]
        content = "\n\n".join(filter(None, [*parts, await context.effect(ADVICE)]))
        return [messages[0], {"role": "user", "content": content}]

    def _fill(self, template: str, step: Step, random: Random) -> str:
        inputs, ((file, code),) = step.inputs, step.artifact.items()
        shared = {name: random.choice(texts) for name, texts in self.templates.variations.items()}
        shared["language"] = self.language or fence_language(file)

        def fill(name: str, **values: Any) -> str:
            text = self.templates.texts.get(name, _DEFAULTS.get(name, _DEFAULTS["user"]))
            return text.format_map(shared | {key: str(value) for key, value in values.items()})

        def fill_program(name: str, number: int, other: Mapping[str, Any]) -> str:
            said, snippet = other["metrics"], other["texts"].get(file, code).strip("\n")
            values = {"key_features": said, "unique_features": said, "program_type": "alternative"}
            score = self._format_fitness(_parse_metrics(said))
            return fill(name, program_number=number, score=score, program_snippet=snippet, **values)

        attempts = [
            fill("previous_attempt", attempt_number=n, changes=did, performance=got, outcome=got)
            for n, each in enumerate(inputs.get("attempts", ()), 1)
            for did, _, got in [each.rpartition(" -> ")]
        ]
        # The archive lists the top programs first, and its inspirations last.
        others = [*enumerate(inputs.get("others", ()), 1)]
        cut = (len(others) + 1) // 2
        inspirations = "\n\n".join(fill_program("inspiration_program", *e) for e in others[cut:])
        history = fill(
            "evolution_history",
            previous_attempts="\n".join(attempts),
            top_programs="\n\n".join(fill_program("top_program", *each) for each in others[:cut]),
            inspirations_section=inspirations
            and fill("inspirations_section", inspiration_programs=inspirations),
        )
        metrics = _parse_metrics(inputs.get("metrics", ""))
        return fill(
            template,
            metrics="\n".join(f"- {name}: {value:.4f}" for name, value in metrics.items()),
            fitness_score=self._format_fitness(metrics),
            feature_coords=", ".join(
                f"{n}={metrics[n]:.2f}" for n in self.features if n in metrics
            ),
            feature_dimensions=", ".join(self.features),
            improvement_areas=inputs.get("guidance") or "",
            evolution_history=history.strip(),
            current_program=code.strip("\n"),
            artifacts="\n".join(filter(None, [inputs.get("feedback"), inputs.get("error")])),
        )

    def _format_fitness(self, metrics: Mapping[str, float]) -> str:
        counted = [value for name, value in metrics.items() if name not in self.features]
        return f"{metrics.get('combined_score', fmean(counted or [0])):.4f}"


def _parse_metrics(text: str) -> dict[str, float]:
    return {name: float(value) for name, value in _METRIC.findall(text)}

"""Reads a reflector's reply as changes to an artifact: all of them, or none."""

from __future__ import annotations

import re
from difflib import get_close_matches

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.examples import apart
from evograft.core.parsing import (
    Fence,
    Tag,
    declines,
    fences,
    is_chatter,
    outside,
    tagged,
    tags,
    unclosed,
    unescaped,
    unfenced,
)
from evograft.core.reasoning import split_reasoning
from evograft.core.text import PLACEHOLDER, one_line, words
from evograft.operators.patching import Draft, replace_quoted
from evograft.operators.placing import line_quoted

LONGEST_REPLY = 200_000  # characters
MOST_EDITS = 200
LONGEST_BARE = 400  # past this, untagged text is an essay rather than a rule
REASON_CHARS = 600
SNIPPET_LINES = 2
EDITS = ("add", "remove", "replace", "insert", "delete", "rewrite")
_REMARKS = ("why", "no_edit", "wrong_label")
_ANCHORS = ("after", "under", "section")
_ADDITION = re.compile(r"(?i)\b(?:add|adding|append|appending|insert|inserting)\b")
_WHOLE = re.compile(
    r"(?i)\b(?:whole|full|complete|rewritten|revised|updated|improved|new|final) "
    r"(?:system )?(?:prompt|instructions|version|text)\b"
)
_ELISION = re.compile(
    r"(?im)^\W{0,8}(?:the )?(?:rest|remainder|everything else|other \w+|existing \w+)"
    r"[\w ]{0,40}(?:unchanged|the same|as before)\W{0,8}$"
)
_COMMENT = re.compile(  # a sentence about the reflector's work, and not a rule for the assistant
    r"(?i)\b(?:(?:the|this|these) (?:current )?(?:prompt|instructions|failures?|gold)"
    r"|(?:an|any|no) edit|mislabell?ed|labell?ing error|label noise)\b"
)


def read_edits(artifact: Artifact, reply: str, home: str, files: bool = False) -> Diff:
    """Applies every edit in the reply, and raises `Rejected` if any of them cannot be made.

    `home` is the part that takes new text if the edit names none. With `files`, parts can be made
    and deleted. A reply that declines to edit is rejected as "no_edit", with the model's reason.
    """
    reply = split_reasoning(reply)[0].replace("\r\n", "\n").strip()
    if len(reply) > LONGEST_REPLY:
        raise Rejected("too_long", f"the reply is over {LONGEST_REPLY:,} characters")
    found = tags(reply, *EDITS, *_REMARKS, empty=("delete", "no_edit"))
    prose, edits = outside(reply, found).strip(), [tag for tag in found if _is_edit(tag)]
    edits = edits or [tag for tag in tags(prose, *EDITS) if _is_edit(tag)]  # those in backticks
    if len(edits) > MOST_EDITS:
        raise Rejected("too_long", f"the reply has more than {MOST_EDITS} edits")
    if name := unclosed(prose, *EDITS):
        raise Rejected("unreadable", f"<{name}> is never closed")
    why = one_line(" ".join(tag.text() for tag in found if tag.name == "why"), REASON_CHARS)
    drafts = {key: Draft(text) for key, text in artifact.items()}
    for tag in {(tag.name, str(tag.attributes), tag.body): tag for tag in edits}.values():
        _apply(drafts, tag, home, files)
    if not edits and not _apply_untagged(drafts, prose, home, found):
        remarks = " ".join(tag.text() for tag in found if tag.name != "why")
        raise Rejected("no_edit", why or one_line(f"{prose} {remarks}", REASON_CHARS))
    texts = {key: draft.text for key, draft in drafts.items()}
    changed = {k: texts.get(k) for k in {**artifact, **texts} if texts.get(k) != artifact.get(k)}
    return Diff(changed, why)


def whole_prompt(body: str, old: str) -> str:
    """The text of a tag that holds a whole prompt, without a fence that the model put round it."""
    text = unescaped(body, old).strip("\n")
    return _complete(unfenced(text) if unfenced(old) == old else text, old)


def fenced_prompt(blocks: list[Fence], old: str) -> str | None:
    """The last block that is a whole new version of `old`. A lone block may be wholly new."""
    blocks = [each for each in blocks if each.language != "diff"]
    changed = [each for each in blocks if each.body.strip() not in old] or blocks
    wholes = [each for each in changed if _is_whole(each, old)]
    if not wholes and len(blocks) == 1 and not _ADDITION.search(blocks[0].label):
        wholes = [each for each in blocks if not each.label or 2 * len(each.body) >= len(old)]
    wholes.sort(key=lambda each: (_kept(old, each.body) > 0.5, each.language != "json"))
    return _complete(wholes[-1].body, old) if wholes else None


def _complete(text: str, old: str) -> str:
    if _ELISION.search(text) and not _ELISION.search(old):
        raise Rejected("unreadable", "the new text leaves parts out; write all of it")
    return text


def _is_edit(tag: Tag) -> bool:
    if tag.name == "delete" or not tag.body:
        return tag.name in EDITS and (bool(tag.attributes or tag.body) or not tag.inline)
    is_refusal = tag.name == "add" and len(words(tag.body)) <= 4 and declines(tag.body)
    return tag.name in EDITS and not is_refusal


def _apply(drafts: dict[str, Draft], tag: Tag, home: str, files: bool) -> None:
    part = tag.attributes.get("part", "")
    if part not in drafts:
        part = next((key for key in drafts if key.casefold() == part.casefold()), part)
    named = {part: drafts[part]} if part in drafts else drafts
    inner = tags(tag.body, "old", "after", "new")
    if tag.name == "delete" and not tag.body.strip():
        if not files or drafts.pop(part, None) is None:
            raise Rejected("unreadable", f"there is no file {part!r} to delete")
    elif tag.name in ("remove", "delete"):
        replace_quoted([*named.values()], tagged(tag.body, "old") or tag.body, "")
    elif tag.name == "replace" or (tag.name == "insert" and inner):
        quoting = "old" if tag.name == "replace" else "after"
        olds, news = ([each.body for each in inner if each.name == n] for n in (quoting, "new"))
        if not olds or len(olds) != len(news):
            raise Rejected("unreadable", f"<{tag.name}> needs one <{quoting}> and one <new>")
        for old, new in zip(olds, news, strict=True):
            replace_quoted([*named.values()], old, new, keep=tag.name == "insert")
    elif not tag.text().strip(". \n"):
        raise Rejected("unreadable", f"<{tag.name}> holds no text")
    elif files and part and part not in drafts:
        drafts[part] = Draft(f"{tag.text()}\n")
    else:
        key = part if part and len(drafts) > 1 else home
        anchor = next(filter(None, map(tag.attributes.get, _ANCHORS)), "")
        if anchor and not part:
            holders = (k for k in (home, *drafts) if k in drafts and _holds(drafts[k], anchor))
            key = next(holders, home)
        draft = drafts.setdefault(key, Draft(""))
        if tag.name == "rewrite":
            draft.rewrite(whole_prompt(tag.body, draft.original))
        else:
            draft.add(tag.text(draft.original), anchor)


def _holds(draft: Draft, anchor: str) -> bool:
    return any(line_quoted(text, anchor) is not None for text in (draft.text, draft.original))


def _apply_untagged(drafts: dict[str, Draft], prose: str, home: str, found: list[Tag]) -> bool:
    """Reads a fenced prompt, a fenced snippet or a bare sentence. False if it declines to edit."""
    draft, names = drafts.setdefault(home, Draft("")), {tag.name for tag in found}
    if "no_edit" in names or (names and not prose):
        return False
    if draft.text.strip() and prose.startswith(draft.text.strip()):
        draft.rewrite(prose)
        return True
    blocks = [b for b in fences(prose, prose=True) if b.body.strip() and b.language != "diff"]
    if len(blocks) > MOST_EDITS:
        raise Rejected("too_long", f"the reply has more than {MOST_EDITS} blocks")
    wholes: dict[str, list[Fence]] = {}
    for block in blocks:
        key = max(drafts, key=lambda k: (_kept(drafts[k].text, block.body) > 0.5, k == home))
        if block.body.strip() != drafts[key].text.strip() and _is_whole(block, drafts[key].text):
            wholes.setdefault(key, []).append(block)
    for key, versions in wholes.items():
        drafts[key].rewrite(fenced_prompt(versions, drafts[key].text) or "")
    if wholes:
        return True
    if "wrong_label" in names or declines(prose):
        return False
    if len(blocks) == 1 and blocks[0].body.strip() == draft.text.strip():
        return True
    if blocks:
        if len(blocks) > 1 or not _is_snippet(blocks[0], draft.text):
            detail = "a fenced block is neither the whole text nor plainly an addition; use tags"
            raise Rejected("unreadable", detail)
        draft.add(blocks[0].body)
        return True
    sentence = "\n" not in prose and len(prose) <= LONGEST_BARE and not prose.startswith("<")
    one_word = prose.isascii() and " " not in prose
    is_remark = is_chatter(prose) or _COMMENT.search(prose) or prose.endswith(("?", ":"))
    if not sentence or one_word or is_remark:
        raise Rejected("unreadable", f"no edit in {one_line(prose)!r}")
    draft.add(prose)
    return True


def _kept(text: str, block: str) -> float:
    """The share of the words of a prompt's instructions that a block repeats."""
    every = set(words(apart(text)[0]))
    telling = {word for word in every if len(word) > 3} or every
    return len(telling & set(words(block))) / max(1, len(telling))


def _is_whole(block: Fence, text: str) -> bool:
    instructions, body = apart(text)[0].strip(), block.body.strip()
    kept, is_short = _kept(text, body), body.count("\n") < SNIPPET_LINES
    called_whole, share = _WHOLE.search(block.label), len(body) / max(1, len(instructions))
    if instructions in body:
        return True
    if body in text:  # a quotation
        return False
    if _ADDITION.search(block.label) and not called_whole and (is_short or kept < 0.8):
        return False
    placeholders, given = (set(PLACEHOLDER.findall(each)) for each in (instructions, body))
    if placeholders and not placeholders & given:
        return kept > 0.5 and not is_short
    if is_short:
        return kept > 0.5 or (kept > 0 and share >= 0.5 and bool(called_whole or placeholders))
    return kept > 0.5 or share >= 0.5 or bool(called_whole or placeholders)


def _is_snippet(block: Fence, text: str) -> bool:
    """A block that rewords lines of the prompt is no addition: it would contradict them."""
    lines, known = block.body.strip().split("\n"), [line[:300] for line in text.split("\n")]
    if _ADDITION.search(block.label):
        return True
    return len(lines) <= SNIPPET_LINES and not any(
        get_close_matches(line[:300], known, n=1, cutoff=0.8) for line in lines
    )

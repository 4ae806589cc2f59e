"""Reads a reflector's reply as changes to an artifact: all of them, or none."""

from __future__ import annotations

import re
from difflib import get_close_matches

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.reasoning import split_reasoning
from evograft.core.text import one_line
from evograft.operators.placing import with_line

LONGEST_REPLY = 50_000  # characters
LONGEST_BARE = 400  # past this, untagged text is an essay rather than a rule
_EDIT = re.compile(
    r"""<(add|remove|replace|insert|delete)(?:\s+part=["']?([^"'<>\n]{1,200})["']?)?\s*/?>"""
)
_FENCE = re.compile(r"^(`{3,})[^`\n]*\n", re.MULTILINE)
_CHATTER = re.compile(
    r"(sure|certainly|of course|okay|ok|yes|hello|hi|thanks|thank you|sorry|happy to|glad to"
    r"|here is|here are|here's|as an ai|no changes?|none|n/a|i|let me)(?![\w-])",
    re.IGNORECASE,
)


def read_edits(artifact: Artifact, reply: str, home: str, files: bool = False) -> Diff:
    """`home` is the key that an addition goes to if it names none. `files` can come and go."""
    reply = split_reasoning(reply)[0].replace("\r\n", "\n").strip()
    if len(reply) > LONGEST_REPLY:
        raise Rejected("too_long", f"the reply is over {LONGEST_REPLY:,} characters")
    texts, position = dict(artifact), 0
    while found := _EDIT.search(reply, position):
        kind, part = found[1], (found[2] or "").strip()
        end = found.end() if kind == "delete" else reply.find(f"</{kind}>", found.end())
        if end < 0:
            raise Rejected("unreadable", f"<{kind}> is never closed")
        if kind == "delete":
            if not files or texts.pop(part, None) is None:
                raise Rejected("unreadable", f"there is no file {part!r} to delete")
        elif files and kind == "add" and part and part not in texts:
            texts[part] = reply[found.end() : end].strip("\n") + "\n"
        else:
            _apply(texts, kind, part, reply[found.end() : end], home)
        position = end
    why = tagged(reply, "why") or ""
    if not position:
        texts[home] = _untagged(texts.get(home, ""), re.sub(r"(?s)^<why>.*?</why>\s*", "", reply))
    changed = {k: texts.get(k) for k in {**artifact, **texts} if texts.get(k) != artifact.get(k)}
    return Diff(changed, one_line(why, 400))


def tagged(text: str, tag: str) -> str | None:
    start, end = text.find(f"<{tag}>"), text.rfind(f"</{tag}>")
    return text[start + len(tag) + 2 : end].strip("\n") if 0 <= start < end else None


def _apply(texts: dict[str, str], kind: str, part: str, body: str, home: str) -> None:
    if kind == "add":
        key = part if part and len(texts) > 1 else home
        if not body.strip(". \n"):
            raise Rejected("unreadable", "<add> holds no text")
        texts[key] = with_line(texts.get(key, ""), body.strip())
        return
    old, new = (body, "") if kind == "remove" else (tagged(body, "old"), tagged(body, "new"))
    if kind == "insert" and new is not None and (old := tagged(body, "after")):
        new = f"{old.strip()}\n{new.strip()}"
    if old is None or new is None or not (old := old.strip()):
        raise Rejected("unreadable", f"<{kind}> does not quote the text that it changes")
    keys = [part] if part in texts else list(texts)
    places = [key for key in keys for _ in range(texts[key].count(old))]
    if not places:
        lines = [line for key in keys for line in texts[key].split("\n")]
        nearest = get_close_matches(old[:500], lines, n=1, cutoff=0.3)
        hint = f"; the nearest line is {one_line(nearest[0], 200)!r}" if nearest else ""
        raise Rejected("text_not_found", f"{one_line(old)!r} is not in the text{hint}")
    if len(places) > 1:
        raise Rejected("ambiguous", f"{one_line(old)!r} occurs {len(places)} times; quote more")
    text = texts[places[0]]
    if not new.strip() and f"\n{old}\n" in f"\n{text}\n":
        texts[places[0]] = f"\n{text}\n".replace(f"\n{old}\n", "\n")[1:-1]
    else:
        texts[places[0]] = text.replace(old, new.strip())


def _untagged(text: str, reply: str) -> str:
    """A bare sentence or a fenced block is text to add. It never takes the place of the prompt."""
    if fence := _FENCE.search(reply):
        end = reply.rfind(f"\n{fence[1]}")  # the last one, since the block may hold fences itself
        if end >= fence.end():
            block = reply[fence.end() : end]
            return block if text.strip() in block else with_line(text, block)
    if text.strip() and reply.startswith(text.strip()):
        return reply
    sentence = "\n" not in reply and len(reply) <= LONGEST_BARE and not reply.startswith("<")
    one_word = reply.isascii() and " " not in reply
    if not sentence or one_word or _CHATTER.match(reply) or reply.endswith(("?", ":")):
        raise Rejected("unreadable", f"no edit in {one_line(reply)!r}")
    return with_line(text, reply)

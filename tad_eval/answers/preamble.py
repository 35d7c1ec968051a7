"""Removes the preamble of a response: reasoning blocks and an echoed prompt."""

import re

from tad_eval.answers.text import compile_regex

_TAG_NAMES = "(?:seed:)?think|thinking|thought|reasoning|analysis|scratchpad"
# Most models' tags, then Mistral's, Gemma's, Kimi's, OpenThoughts' and gpt-oss's.
_START_TAG = compile_regex(
    rf"<(?:{_TAG_NAMES})>|\[THINK\]|<\|channel>|◁think▷|<\|begin_of_thought\|>|<\|channel\|>analysis"
)
_END_TAG = compile_regex(
    rf"</(?:{_TAG_NAMES})>|\[/THINK\]|<channel\|>|◁/think▷|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>"
)
_MARKUP = r"""[\s*_`#>"'“‘(]*"""
_PREAMBLE = re.compile(rf"(?:\s*(?:{_START_TAG.pattern}).*?(?:{_END_TAG.pattern}))?{_MARKUP}", re.I | re.DOTALL)

# These match a chat transcript, as `tokenizer.decode` returns it for a whole sequence, with or without special tokens.
_SPECIAL_TOKENS = r"(?:<[^<>\s]+>)*"
# "Human" on a line of its own is an option, not a role.
_USER_ROLE = rf"{_SPECIAL_TOKENS}[ #]*(?:(?:system|user|human):|(?:system|user)$)"
_USER_TURN = re.compile(rf"^{_USER_ROLE}|\[INST\]|<\|user\|>", re.IGNORECASE | re.MULTILINE)
_ASSISTANT_TURN = re.compile(
    rf"\b(?:assistant|model):|(?:^|>)(?:assistant|model){_SPECIAL_TOKENS}$|\[/INST\]|<\|assistant\|>",
    re.IGNORECASE | re.MULTILINE,
)
_NEXT_USER_TURN = re.compile(rf"\S\s*(?:\n{_USER_ROLE}|\[INST\]|<\|user\|>)", re.IGNORECASE | re.MULTILINE)
_SENTENCE = re.compile(r"[^.!?。？\n]*[.!?。？\n]*")
_INSTRUCTION = compile_regex(r"\s*(?:please|focus|listen|say|reply|respond|start|answer(?! is\b)) [^:]*$")


def is_reasoning_marker(token: str) -> bool:
    return bool(_START_TAG.fullmatch(token) or _END_TAG.fullmatch(token))


def get_unclosed_reasoning_tag(text: str) -> str:
    """Return the start tag of the reasoning block that `text` leaves open, or "" if there is none."""
    tag = _START_TAG.search(_END_TAG.split(text)[-1])
    return tag[0] if tag else ""


def starts_with_preamble(text: str) -> bool:
    """Return whether `text` starts with a preamble, in which case its first-step logits do not reflect its answer."""
    return bool(_START_TAG.match(text.lstrip()) or _USER_TURN.match(text.lstrip()))


def strip_preamble(text: str) -> str:
    """Return `text` without a leading closed reasoning block and leading markup."""
    return _PREAMBLE.sub("", text, count=1)


def remove_reasoning_blocks(text: str) -> str:
    """Return the parts of `text` outside reasoning blocks. An unclosed block extends to the end of `text`."""
    *closed_parts, last_part = _END_TAG.split(text)
    # A chat template may contain the start tag, so an end tag alone also closes a block.
    parts = [part for part in closed_parts if _START_TAG.search(part)] + [last_part]
    content = "\n".join(_START_TAG.split(part)[0] for part in parts)
    return "" if _START_TAG.search(last_part) and not content.strip() else content


def count_words(text: str) -> int:
    """Return the number of words in `text` outside reasoning blocks."""
    return len(remove_reasoning_blocks(text).split())


def remove_other_turns(text: str) -> str:
    """Return the assistant's turn in `text`, without an echoed prompt before it or generated turns after it."""
    user_turn = _USER_TURN.search(text)
    assistant_turn = _ASSISTANT_TURN.search(text)
    starts_with_user_turn = user_turn and not re.sub(rf"\s|{_SPECIAL_TOKENS}", "", text[: user_turn.start()])
    if assistant_turn and (starts_with_user_turn or (not user_turn and "?" in text[: assistant_turn.start()])):
        text = text[assistant_turn.end() :]
    next_turn = _NEXT_USER_TURN.search(text)
    return text[: next_turn.start() + 1] if next_turn else text


def remove_questions(text: str) -> str:
    """Return `text` without questions and instructions, which echo the prompt."""
    statements = (sentence for sentence in _SENTENCE.findall(text) if not sentence.rstrip().endswith(("?", "？")))
    return "".join(statement for statement in statements if not _INSTRUCTION.match(statement))

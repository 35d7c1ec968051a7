"""Checks that a chat template renders the user's text and then starts the assistant's turn."""

import re
from collections.abc import Callable

from tad_eval.errors import TadError
from tad_eval.models.overrides import Conversation

# Takes a conversation and add_generation_prompt.
Renderer = Callable[[Conversation, bool], str]

_DUMMY_REPLY = "dummy assistant reply"
_END_OF_TURN_TOKENS = ("<|im_end|>", "<end_of_turn>", "<turn|>", "<|end|>", "<|eot_id|>", "<|end_of_text|>", "</s>")
# Some templates put an empty reasoning block before a stored reply, and not in the generation prompt.
_IGNORED_IN_HEADER = re.compile(r"\s+|</?think>")


def create_template_error(source_name: str, problem: str) -> TadError:
    return TadError(
        f"The chat template of {source_name} {problem} "
        "Correct its chat_template.jinja, or use another checkpoint's template with processor=NAME."
    )


def render_prompt(render: Renderer, conversation: Conversation, source_name: str) -> str:
    """Return the prompt for `conversation`, or raise a TadError if the template fails on it."""
    try:
        return render(conversation, True)
    except Exception as error:  # a Jinja expression can raise any exception
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        problem = f"cannot render a message with audio ({cause})."
        if isinstance(error, TypeError) or "'list object'" in str(error):
            problem += " It appears to be text-only: it expects `content` to be a string, not a list of parts."
        raise create_template_error(source_name, problem) from error


def validate_prompt(
    render: Renderer, conversation: Conversation, user_text: str, eos_token: str | None, source_name: str
) -> None:
    """Raise unless the rendered prompt contains `user_text` and ends where the assistant's reply starts."""
    prompt = render(conversation, True)
    suffix = _get_text_after(prompt, user_text)
    if suffix is None:
        raise create_template_error(source_name, "omits the user's text, so the model would never see the question.")
    if prompt != render(conversation, False):
        return

    # The template ignores add_generation_prompt, which is correct only if it always appends the assistant's header.
    header = _find_reply_header(render, conversation, user_text)
    if header is None:
        end_of_turn_tokens = (*_END_OF_TURN_TOKENS, *([eos_token] if eos_token else []))
        has_header = bool(suffix.strip()) and not suffix.rstrip().endswith(end_of_turn_tokens)
    else:
        has_header = _IGNORED_IN_HEADER.sub("", suffix).endswith(_IGNORED_IN_HEADER.sub("", header))
    if not has_header:
        expected = f", but a reply follows {header!r}" if header else ""
        raise create_template_error(
            source_name,
            f"has no generation prompt: it ignores add_generation_prompt, and the prompt ends in {suffix[-80:]!r}"
            f"{expected}. The first generated token would not be the start of the answer.",
        )


def _get_text_after(rendered: str, text: str) -> str | None:
    match = re.search(re.escape(text), rendered, re.IGNORECASE)
    return rendered[match.end() :] if match else None


def _find_reply_header(render: Renderer, conversation: Conversation, user_text: str) -> str | None:
    """Return the text between the user's text and a reply, or None if the template cannot render a second turn."""
    for content in ([{"type": "text", "text": _DUMMY_REPLY}], _DUMMY_REPLY):
        try:
            rendered = render([*conversation, {"role": "assistant", "content": content}], False)
        except Exception:  # the template may accept only the other form of `content`
            continue
        header, reply, _ = (_get_text_after(rendered, user_text) or "").partition(_DUMMY_REPLY)
        # A template that expects a string may print the list's repr.
        if reply and "'type': 'text'" not in header:
            return header
    return None

"""Finds the token ids of the answers on a vLLM server, whose `logprob_token_ids` reports them at any rank."""

import logging
from collections.abc import Iterable
from functools import cache

from tad_eval.audio.references import create_blank_audio
from tad_eval.backends.openai.chat import ChatInput, ChatSession
from tad_eval.backends.openai.client import ChatClient, RequestRejectedError
from tad_eval.backends.openai.options import ServerOptions

log = logging.getLogger(__name__)

# vLLM's limit for one request.
_MAX_TOKEN_ID_COUNT = 128
# A server that ignores `logprob_token_ids` does not report these as the reply to `_PROBE_PROMPT`.
_PROBE_FORMS = ("Q", "Z")
_PROBE_PROMPT = "Is there any sound?"


class AnswerTokenizer:
    def __init__(self, client: ChatClient) -> None:
        self._tokenize_text = cache(client.tokenize_text)

    def list_token_ids(self, forms: Iterable[str]) -> tuple[int, ...]:
        """Return the ids of all tokens of `forms`, or none if they are too many for one request.

        A reply names its tokens by their text, so the fragments of a form of several tokens never count as an answer.
        """
        token_ids = dict.fromkeys(token_id for form in forms for token_id in self._tokenize_text(form))
        return tuple(token_ids) if len(token_ids) <= _MAX_TOKEN_ID_COUNT else ()


def create_answer_tokenizer(client: ChatClient, options: ServerOptions) -> AnswerTokenizer | None:
    """Return None unless a test request shows that the server applies `logprob_token_ids`.

    vLLM accepts and ignores a field that its version does not have.
    """
    tokenizer = AnswerTokenizer(client)
    chat = ChatSession(client, options, {})
    chat_input = ChatInput([chat.encode_audio(create_blank_audio(options.sampling_rate))], _PROBE_PROMPT)
    try:
        chat_input = chat_input._replace(logprob_token_ids=tokenizer.list_token_ids(_PROBE_FORMS))
        reply = chat.request_short_completion(chat_input, 1, logprobs=True)
    except RequestRejectedError as error:
        cause = error.reason.rstrip(".")
    else:
        if {token.strip() for token in reply.logprobs or ()}.issuperset(_PROBE_FORMS):
            return tokenizer
        cause = "the server ignores the field"
    log.warning(
        "%s is run without logprob_token_ids (%s). A contrast reads only its top_logprobs=%d tokens.",
        *(options.model, cause, options.top_logprobs),
    )
    return None

"""Tokenizes the text after a prompt's audio without the processor, which would extract audio features each time."""

import re
from collections.abc import Callable, Container, Sequence
from itertools import groupby

type TokenIds = tuple[int, ...]


class SuffixTemplate:
    """The suffix of a dummy prompt, split at its special tokens, at which tokenizers always split."""

    def __init__(
        self,
        token_ids: TokenIds,
        dummy_texts: Sequence[str],
        special_token_ids: Container[int],
        detokenize: Callable[[TokenIds], str],
    ) -> None:
        self._dummy_texts = dummy_texts
        self._pattern = re.compile("|".join(map(re.escape, dummy_texts)))
        # A part that contains a dummy text is kept as text.
        self._parts: list[TokenIds | str] = []
        for is_special, run in groupby(token_ids, special_token_ids.__contains__):
            part = tuple(run)
            text = "" if is_special else detokenize(part)
            self._parts.append(text if self._pattern.search(text) else part)

    @property
    def has_all_texts(self) -> bool:
        texts = (part for part in self._parts if isinstance(part, str))
        return self._pattern.findall("\n".join(texts)) == list(self._dummy_texts)

    @property
    def end_of_turn_token_ids(self) -> TokenIds:
        """The special token that follows the first text, if there is one."""
        for part, next_part in zip(self._parts, self._parts[1:], strict=False):
            if isinstance(part, str) and isinstance(next_part, tuple):
                return next_part[:1]
        return ()

    def splice_texts(self, texts: Sequence[str], tokenize: Callable[[str], TokenIds]) -> TokenIds:
        """Return the suffix with `texts` in place of the dummy texts."""
        replacements = dict(zip(self._dummy_texts, texts, strict=True))
        token_ids: TokenIds = ()
        for part in self._parts:
            if isinstance(part, str):
                token_ids += tokenize(self._pattern.sub(lambda match: replacements[match[0]], part))
            else:
                token_ids += part
        return token_ids

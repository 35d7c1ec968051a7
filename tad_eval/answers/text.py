"""Text normalization and stemming, shared by the parsers."""

import re
import unicodedata
from functools import lru_cache

# Model-labelled: the forms that no suffix rule covers.
_IRREGULAR_FORMS = {"men": "man", "women": "woman", "children": "child", "people": "person", "feet": "foot"}
_IRREGULAR_FORMS |= {"mice": "mouse", "geese": "goose", "teeth": "tooth"}
_IRREGULAR_FORMS |= {"1st": "first", "2nd": "second", "3rd": "third", "4th": "fourth"}


def compile_regex(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


def normalize_text(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)
    for old, new in ("’'", "‘'", '“"', '”"', "♯#", "♭b", "−-", "–-", "\r\n"):
        text = text.replace(old, new)
    text = text.replace(" & ", " and ")
    text = re.sub(r"\b([Cc])an(?:no|')t\b", r"\1an not", text).replace("n't", " not")
    return re.sub(r"[^\S\n]+", " ", text).strip()


@lru_cache(maxsize=8192)
def get_stem(word: str) -> str:
    """Strip inflectional and derivational suffixes from `word`. Short words keep theirs: "many" is not "man"."""
    word = _IRREGULAR_FORMS.get(word, word)
    word = re.sub(r"(?<=..)ies$", "y", word)
    word = re.sub(r"(?:(?<=ss|sh|ch)|(?<=..x))es$|(?<=..[^sui])s$", "", word)
    word = re.sub(r"(?<=...)(?:ful)?(?:ness|ly)$|(?<=...)ful$|(?<=....)(?:ous|ity|ion)$", "", word)
    if verb := re.fullmatch(r"(.{3,}?)(?:ing|(?<!e)ed)", word):
        word = verb[1]
        if re.fullmatch(r"[^aeiou][aeiou][^aeiouwxy]", word):
            word += "e"  # diving, dive
        word = re.sub(r"(?<=..)([bdgmnprt])\1$", r"\1", word)  # humming, hum
    word = re.sub(r"(?<=....)[eiy]$", "", word)
    return re.sub(r"(?<=..[^aeiour])er$", "r", word)  # hunger, hungry; winter, wintry

import pytest
import transformers

from tad_eval import TadError
from tad_eval.answers.base import get_answer_token_ids
from tad_eval.answers.yes_no.parser import YesNoAnswerType, YesNoOptions

CHINESE = YesNoOptions.from_arguments({"yes_words": "yes|是|有", "no_words": "no|没有|不是|有没有"})


@pytest.fixture(scope="module")
def tokenizer(tiny_checkpoint):
    return transformers.AutoTokenizer.from_pretrained(tiny_checkpoint)


def test_answer_tokens_are_whole_words(tokenizer):
    token_ids = get_answer_token_ids(YesNoAnswerType(CHINESE), tokenizer)
    assert [tokenizer.decode([token_id]) for token_id in token_ids["yes"]] == ["yes", " yes", "Yes", " Yes"]
    assert set(token_ids["yes"]).isdisjoint(token_ids["no"])


def test_an_answer_without_a_whole_word_token_is_rejected(tokenizer):
    answer_type = YesNoAnswerType(YesNoOptions.from_arguments({"yes_words": "是"}))
    with pytest.raises(TadError, match=r"No single token .* '是'\. Change yes_words"):
        get_answer_token_ids(answer_type, tokenizer)

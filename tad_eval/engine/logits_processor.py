"""TAD as a logits processor for `model.generate`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from tad_eval.answers.base import get_answer_token_ids
from tad_eval.answers.yes_no.parser import YesNoAnswerType, YesNoOptions
from tad_eval.errors import TadError
from tad_eval.methods.step import Step
from tad_eval.methods.tad import TAD
from tad_eval.models.adapter import ModelAdapter


class TADLogitsProcessor(transformers.LogitsProcessor):
    """Runs the silent branch beside `generate`, with a separate KV cache. `gamma=0` gives AAD.

    `silent_inputs` is the processor's output for the same left-padded batch, with zeros in place of each clip.
    Create one for each call of `generate`, and pass `do_sample=False, repetition_penalty=1.0` for the paper's method.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        silent_inputs: Mapping[str, Any],
        alpha: float = 1.0,
        tau: float = 0.2,
        gamma: float = 2.5,
        yes_words: Sequence[str] = ("yes",),
        no_words: Sequence[str] = ("no",),
    ) -> None:
        self._method = TAD.from_arguments({"alpha": alpha, "tau": tau, "gamma": gamma})
        answer_type = YesNoAnswerType(YesNoOptions.from_arguments({"yes_words": yes_words, "no_words": no_words}))
        token_ids_by_answer = get_answer_token_ids(answer_type, tokenizer)
        self._token_sets = {answer: torch.tensor(token_ids) for answer, token_ids in token_ids_by_answer.items()}
        self._adapter = ModelAdapter(model)
        self._silent_inputs = dict(silent_inputs)
        self._attention_mask = silent_inputs.get("attention_mask", torch.ones_like(silent_inputs["input_ids"]))
        if not self._attention_mask[:, -1].all():
            raise TadError("silent_inputs is padded on the right. Set processor.tokenizer.padding_side = 'left'.")
        self._kv_cache: Any = None
        self._previous_input_ids: Tensor | None = None

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        is_same_call = self._previous_input_ids is None or input_ids[:, :-1].equal(self._previous_input_ids)
        if len(input_ids) != len(self._attention_mask) or not is_same_call:
            raise TadError("A TADLogitsProcessor serves one generate() call, with num_beams=1, on one batch.")
        if self._previous_input_ids is None:
            inputs = self._silent_inputs
        else:
            inputs = {"input_ids": input_ids[:, -1:], "cache": self._kv_cache}
            self._attention_mask = torch.nn.functional.pad(self._attention_mask, (0, 1), value=1)
        self._previous_input_ids = input_ids
        position_ids = (self._attention_mask.cumsum(dim=1) - 1).clamp_min(0)[:, -inputs["input_ids"].shape[1] :]
        inputs = inputs | {"attention_mask": self._attention_mask, "position_ids": position_ids}
        output = self._adapter.run_forward(inputs)
        self._kv_cache = output.cache
        step_index = self._attention_mask.shape[1] - self._silent_inputs["input_ids"].shape[1]
        step = Step(scores, {"silence": output.logits[:, -1].to(scores)}, step_index, self._token_sets)
        # Tokens that another processor has banned stay banned.
        return self._method.compute_final_scores(step).masked_fill(scores.isneginf(), -torch.inf)

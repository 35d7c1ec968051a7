"""The oracle for methods and protocols: each is written directly on unmodified transformers, for one row."""

import copy
import math
from contextlib import contextmanager

import numpy as np
import soundfile
import stock
import torch
import transformers as tf
from transformers.masking_utils import eager_mask


class DirectModel:
    """A message is a role, a list of audio files or waveforms, and a text."""

    def __init__(self, model, processor, system=None, **template_options):
        """`system` is Granite Speech's default system prompt, whose messages are strings."""
        self.model = model
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.system = system
        self.template_options = template_options
        self.decoder = model.get_decoder()
        while not hasattr(self.decoder, "layers"):
            self.decoder = self.decoder.get_decoder()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, token_ids):
        return self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def build_inputs(self, messages):
        def read_waveform(audio):
            return audio if isinstance(audio, np.ndarray) else soundfile.read(audio, dtype="float32")[0]

        waveforms = [read_waveform(audio) for _, clips, _ in messages for audio in clips]
        if self.system:
            messages = messages if messages[0][0] == "system" else [("system", [], self.system), *messages]
            chat = [{"role": role, "content": "<|audio|>" * len(clips) + text} for role, clips, text in messages]
            rendered = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            return self.processor(rendered, list(map(torch.from_numpy, waveforms)) or None, return_tensors="pt")
        is_mistral = isinstance(self.processor, tf.VoxtralProcessor)
        chat = []
        for role, clips, text in messages:
            parts = [{"path": str(audio)} if is_mistral else {"audio": read_waveform(audio)} for audio in clips]
            content = [*({"type": "audio"} | part for part in parts), {"type": "text", "text": text}]
            chat.append({"role": role, "content": content})
        options = self.template_options | ({} if is_mistral else {"add_generation_prompt": True})
        if not waveforms and not is_mistral:
            return {"input_ids": torch.tensor([self.encode(self.processor.apply_chat_template(chat, **options))])}
        return self.processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt", **options)

    def compute_margin(self, scores):
        yes, no = (scores[stock.get_answer_token_ids(self.tokenizer, word)].logsumexp(0) for word in ("yes", "no"))
        return float((yes - no).nan_to_num(0, 10_000, -10_000))

    def generate(self, steps, max_tokens, is_finished=lambda text: False):
        """`steps` yields each step's scores, and is sent the chosen token. Return the text and the first margin."""
        scores = next(steps)
        margin = self.compute_margin(scores)
        token_ids = []
        while (token_id := int(scores.argmax())) != self.tokenizer.eos_token_id:
            token_ids.append(token_id)
            if len(token_ids) == max_tokens or is_finished(self.decode(token_ids)):
                break
            scores = steps.send(token_id)
        return self.decode(token_ids), margin

    def score_continuation(self, steps, text):
        """Return the log-likelihood of `text` under the scores of `steps`, and whether it is their greedy choice."""
        loglikelihood = 0.0
        is_greedy = True
        previous_token_id = None
        for token_id in self.encode(text):
            scores = steps.send(previous_token_id)
            loglikelihood += float(scores.log_softmax(0)[token_id])
            is_greedy &= int(scores.argmax()) == token_id
            previous_token_id = token_id
        return loglikelihood, is_greedy


class Stream:
    """One sequence with transformers' own cache. `edit` changes its last query's scores on the audio in `layers`."""

    def __init__(self, direct, messages, edit=None, layers=(), skipped_audio_tokens=0):
        self.direct = direct
        self.edit = edit
        self.layers = layers
        inputs = direct.build_inputs(messages)
        self.is_audio = inputs["input_ids"][0] == direct.tokenizer.convert_tokens_to_ids(direct.processor.audio_token)
        self.is_audio &= self.is_audio.cumsum(0) > skipped_audio_tokens
        self.run_forward(inputs)

    def append_token(self, token_id):
        positions = torch.tensor([[len(self.is_audio)]])
        self.is_audio = torch.nn.functional.pad(self.is_audio, (0, 1))
        self.run_forward({"input_ids": torch.tensor([[token_id]]), "position_ids": positions, "cache": self.cache})

    def fork(self):
        branch = copy.copy(self)
        branch.cache = copy.deepcopy(self.cache)
        return branch

    @torch.no_grad()
    def run_forward(self, inputs):
        self.layer_outputs = []

        def record_output(module, args, output):
            output = output[0] if isinstance(output, tuple) else output
            self.layer_outputs.append((output[0] if output.ndim == 4 else output)[0, -1].clone())

        handles = [layer.register_forward_hook(record_output) for layer in self.direct.decoder.layers]
        with self.patch_attention():
            output = self.direct.model(**inputs, use_cache=True)
        for handle in handles:
            handle.remove()
        self.logits = output.logits[0, -1].float()
        self.cache = output.cache

    @torch.no_grad()
    def compute_layer_logits(self, layer):
        decoder = self.direct.decoder
        head = self.direct.model.get_output_embeddings() or self.direct.model.get_decoder().get_output_embeddings()
        logits = head((getattr(decoder, "norm", None) or decoder.norm_f)(self.layer_outputs[layer]))
        if cap := getattr(decoder.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits / getattr(decoder.config, "logits_scaling", 1)

    @contextmanager
    def patch_attention(self):
        config = self.direct.decoder.config
        previous = config._attn_implementation_internal
        if self.edit:
            tf.AttentionInterface.register("direct", self.compute_attention)
            tf.AttentionMaskInterface.register("direct", eager_mask)
            config._attn_implementation_internal = "direct"
        yield
        config._attn_implementation_internal = previous

    def compute_attention(self, module, query, key, value, attention_mask, scaling=None, **_):
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        scores = query @ key.mT * (scaling or query.shape[-1] ** -0.5)
        if module.layer_idx in self.layers:
            is_audio = self.is_audio[-key.shape[2] :]
            scores[0, :, -1, is_audio] = self.edit(scores[0, :, -1, is_audio])
        weights = (scores if attention_mask is None else scores + attention_mask).softmax(-1)
        return (weights @ value).transpose(1, 2).contiguous(), None


def iterate_scores(streams, compute_scores):
    """`compute_scores` takes the step's index."""
    for step_index in range(10**6):
        token_id = yield compute_scores(step_index)
        for stream in streams:
            stream.append_token(token_id)


def mask_implausible(scores, logits, plausibility):
    probabilities = logits.softmax(0)
    return scores.masked_fill(probabilities < plausibility * probabilities.max(), -math.inf)


def run_default(direct, messages):
    stream = Stream(direct, messages)
    return iterate_scores([stream], lambda _: stream.logits)


def run_tad(direct, messages, silent_messages, gamma=2.5):
    audio = Stream(direct, messages)
    silent = Stream(direct, silent_messages)

    def compute_scores(step_index):
        scores = 2 * audio.logits - silent.logits
        if step_index == 0 and direct.compute_margin(audio.logits) - direct.compute_margin(silent.logits) < 0.2:
            scores[stock.get_answer_token_ids(direct.tokenizer, "yes")] -= gamma
        return scores

    return iterate_scores([audio, silent], compute_scores)


def run_dola(direct, messages, plausibility=0.1):
    stream = Stream(direct, messages)
    layer_count = len(direct.decoder.layers)

    def compute_divergence(log_q):
        log_p = stream.logits.log_softmax(0).double()
        log_mixture = torch.logaddexp(log_p, log_q.double()) - math.log(2)
        return float((log_p.exp() * (log_p - log_mixture) + log_q.exp() * (log_q - log_mixture)).sum())

    def compute_scores(_):
        layers = range(layer_count // 2 - 1, layer_count - 1, 2)
        log_q = max((stream.compute_layer_logits(layer).log_softmax(0) for layer in layers), key=compute_divergence)
        return mask_implausible(stream.logits.log_softmax(0) - log_q, stream.logits, plausibility)

    return iterate_scores([stream], compute_scores)


def run_amti(direct, messages, max_entropy=1.0):
    stream = Stream(direct, messages)

    def compute_scores(_):
        if torch.distributions.Categorical(logits=stream.logits).entropy() / math.log(2) <= max_entropy:
            return stream.logits
        branch = stream.fork()
        for token_id in direct.encode("Ignore Audio"):
            branch.append_token(token_id)
        return 2 * stream.logits - branch.logits

    return iterate_scores([stream], compute_scores)


def run_pai(direct, messages, layers, plausibility=0.1):
    stream = Stream(direct, messages, lambda scores: scores + 0.2 * scores.abs(), layers)
    text_only = Stream(direct, [(role, [], text) for role, _, text in messages])

    def compute_scores(_):
        scores = 1.1 * stream.logits.log_softmax(0) - 0.1 * text_only.logits.log_softmax(0)
        return mask_implausible(scores, stream.logits, plausibility)

    return iterate_scores([stream, text_only], compute_scores)


def run_mata(direct, messages, layers, alpha=0.1, skipped_audio_tokens=0):
    stream = Stream(direct, messages, lambda scores: scores * (1 + alpha), layers, skipped_audio_tokens)
    return iterate_scores([stream], lambda _: stream.logits)


def describe_clips(direct, clips, max_tokens=64):
    return direct.generate(run_default(direct, [("user", clips, "Describe the audio.")]), max_tokens)[0].strip()


def run_match(direct, messages, description):
    ((_, clips, question),) = messages
    turns = [("user", clips, "Describe the audio."), ("assistant", [], description), ("user", [], question)]
    return run_default(direct, turns)

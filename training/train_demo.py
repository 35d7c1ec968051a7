"""Train the demo model's adapter on synthetic sounds and on ESC-10 (K. Piczak, CC BY 3.0).

Usage: python training/train_demo.py ESC10_DIR

ESC10_DIR holds audio/ and clips.csv (file, sound, fold). Fold 5 is held out. The encoder and the decoder are
frozen; the projector and a LoRA update of the decoder's attention are trained. About 20 minutes on two cores.
"""

import csv
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
import torch
from safetensors.torch import save_file
from torch.func import functional_call

from tad_eval.audio.synthesis import SAMPLING_RATE, SOUND_GENERATORS, synthesize_waveform
from tad_eval.benchmarks.prompts import PromptTemplate
from tad_eval.benchmarks.question_templates import CAPTION_PROMPTS, QUESTION_TEMPLATES
from tad_eval.models.demo import ADAPTER_FILE, assemble_base_model, merge_adapter_weights

STEP_COUNT = 800
CLIPS_PER_STEP = 2
QUESTIONS_PER_CLIP = 6
LORA_RANK = 8
SYNTHETIC_CLIP_COUNT = 560
SILENCE_RATE = 0.04
# The demo task samples its clips with seed 0.
SEED = 1
# Two biases of real training data that cause hallucination: most answers are Yes, and sounds co-occur.
YES_RATE = 0.75
CO_OCCURRENCE_RATE = 0.8
# The fraction of co-occurring pairs in which one sound is inaudible but still labelled.
MASKING_RATE = 0.3
CO_OCCURRING_PAIRS = [("siren", "whistle"), ("beep", "buzzer"), ("knock", "drum"), ("bell", "telephone")]
UNSEEN_SOUNDS = ["speech", "music", "piano", "cat", "train", "wind", "applause", "engine", "bird", "laughter"]
CHOICE_QUESTIONS = ["Which of these sounds is in the audio?", "What makes the sound?", "Which do you hear?"]
PROJECTOR = "model.multi_modal_projector.linear"

Example = tuple[torch.Tensor, list[str]]


class Conversation(NamedTuple):
    prompt: str
    response: str
    # The loss weights of the response's tokens.
    first_token_weight: float
    later_token_weight: float


def sample_synthetic_sounds(rng: np.random.Generator) -> tuple[list[str], list[str]]:
    """Return the audible and the labelled sounds: one or two sounds, each usually with its co-occurring sound."""
    audible = []
    labeled = []
    for pair in rng.choice(CO_OCCURRING_PAIRS, 1 + (rng.random() < 0.3), replace=False):
        sounds = rng.permutation(pair).tolist()[: 2 if rng.random() < CO_OCCURRENCE_RATE else 1]
        audible += sounds[:1] if rng.random() < MASKING_RATE else sounds
        labeled += sounds
    return audible, labeled


def load_waveforms(directory: Path, rng: np.random.Generator) -> list[tuple[np.ndarray, list[str]]]:
    clips = []
    for row in csv.DictReader((directory / "clips.csv").read_text().splitlines()):
        if row["fold"] != "5":
            samples, source_rate = soundfile.read(directory / "audio" / row["file"], dtype="float32", always_2d=True)
            waveform = soxr.resample(samples.mean(axis=1), source_rate, SAMPLING_RATE)
            clips.append((waveform, [row["sound"].replace("_", " ")]))
    for _ in range(SYNTHETIC_CLIP_COUNT):
        audible, sounds = sample_synthetic_sounds(rng)
        clips.append((synthesize_waveform(audible, rng.uniform(3, 5), rng, overlap=rng.uniform(0, 0.3)), sounds))
    silence_count = round(SILENCE_RATE * len(clips))
    return clips + [(np.zeros(int(rng.uniform(3, 10) * SAMPLING_RATE), np.float32), []) for _ in range(silence_count)]


class Trainer:
    def __init__(self, esc10_directory: Path) -> None:
        torch.manual_seed(SEED)
        self.rng = np.random.default_rng(SEED)
        self.model, self.processor = assemble_base_model()
        waveforms = load_waveforms(esc10_directory, self.rng)
        self.examples = [(self.encode_audio(waveform), sounds) for waveform, sounds in waveforms]
        self.vocabulary = sorted({sound for _, sounds in self.examples for sound in sounds})
        self.prompts = [PromptTemplate(name) for name in ("paper", "paper", "aad", "none")]
        self.choice_prompts = [PromptTemplate(name) for name in ("options", "options", "options", "letters")]
        self.adapter = self.fit_projector()
        for name, weight in self.model.named_parameters():
            if "language_model" in name and "self_attn" in name:
                self.adapter[f"{name}:up"] = torch.zeros(weight.shape[0], LORA_RANK)
                self.adapter[f"{name}:down"] = torch.randn(LORA_RANK, weight.shape[1]) / weight.shape[1] ** 0.5

    def tokenize_text(self, text: str) -> list[int]:
        return self.processor.tokenizer.encode(text, add_special_tokens=False)

    def encode_audio(self, waveform: np.ndarray) -> torch.Tensor:
        inputs = self.processor(
            text=self.processor.audio_token, audio=waveform, sampling_rate=SAMPLING_RATE, return_tensors="pt"
        )
        encoder = self.model.model.audio_tower
        frame_count, token_count = encoder._get_feat_extract_output_lengths(int(inputs["feature_attention_mask"].sum()))
        frame_mask = (torch.arange(encoder.max_source_positions) < frame_count)[None, None, None]
        with torch.autocast("cpu", torch.bfloat16):
            output = encoder(inputs["input_features"], attention_mask=frame_mask)
        return output.last_hidden_state[0, :token_count].float()

    def fit_projector(self) -> dict[str, torch.Tensor]:
        """Initialize the projector by ridge regression from each frame to the embedding of its sound's name."""
        table = self.model.get_input_embeddings().weight
        single_label = [(frames, sounds[0]) for frames, sounds in self.examples if len(sounds) == 1]
        features = torch.cat([frames for frames, _ in single_label])
        targets = torch.cat(
            [table[self.tokenize_text(f" {sound}")].mean(0).expand(len(frames), -1) for frames, sound in single_label]
        )
        centered = features - features.mean(0)
        gram_matrix = centered.T @ centered + 0.01 * len(features) * torch.eye(features.shape[1])
        weight = torch.linalg.solve(gram_matrix, centered.T @ targets).T
        bias = targets.mean(0) - weight @ features.mean(0)
        return {f"{PROJECTOR}.weight": weight.contiguous(), f"{PROJECTOR}.bias": bias}

    def sample_negatives(self, sounds: list[str], count: int) -> list[str]:
        """Sample absent sounds: mostly synthetic ones for a synthetic clip, and mostly recorded ones otherwise."""
        is_synthetic = sounds[0] in SOUND_GENERATORS
        same_domain = [sound for sound in self.vocabulary if (sound in SOUND_GENERATORS) == is_synthetic]
        candidates = [sound for sound in [*self.vocabulary, *UNSEEN_SOUNDS] if sound not in sounds]
        weights = np.array([12.0 if sound in same_domain else 1.0 for sound in candidates])
        return self.rng.choice(candidates, count, replace=False, p=weights / weights.sum()).tolist()

    def sample_conversations(self, sounds: list[str]) -> list[Conversation]:
        """Sample yes/no questions, a multiple-choice question and a caption. Silence gets a random clip's labels."""
        rng = self.rng
        sounds = sounds or self.examples[rng.integers(len(self.examples))][1] or ["beep"]
        template = self.prompts[rng.integers(len(self.prompts))]
        conversations = []
        for _ in range(QUESTIONS_PER_CLIP):
            is_positive = rng.random() < YES_RATE
            sound = rng.choice(sounds) if is_positive else self.sample_negatives(sounds, 1)[0]
            prompt = template.render(rng.choice(QUESTION_TEMPLATES).format(sound))
            conversations.append(Conversation(prompt, "Yes, I do." if is_positive else "No, I don't.", 1.0, 0.1))

        target = str(rng.choice(sounds))
        choices = tuple(rng.permutation([target, *self.sample_negatives(sounds, rng.integers(1, 4))]).tolist())
        template = self.choice_prompts[rng.integers(len(self.choice_prompts))]
        conversations.append(Conversation(template.render(rng.choice(CHOICE_QUESTIONS), choices), target, 0.7, 0.2))
        conversations.append(Conversation(rng.choice(CAPTION_PROMPTS), f"I hear {' and '.join(sounds)}.", 0.2, 0.2))
        return conversations

    def tokenize_prompt(self, prompt: str, audio_token_count: int) -> list[int]:
        message = {"role": "user", "content": [{"type": "audio"}, {"type": "text", "text": prompt}]}
        text = self.processor.apply_chat_template([message], add_generation_prompt=True)
        audio_token = self.processor.audio_token
        return self.tokenize_text(text.replace(audio_token, audio_token * audio_token_count))

    def compute_loss(self, example: Example, weights: dict[str, torch.Tensor]) -> torch.Tensor:
        """Pack a clip's conversations into a prefix tree with tree attention, so shared prefixes run once."""
        frames, sounds = example
        # Maps (parent index, token id) to the node's index.
        nodes: dict[tuple[int, int], int] = {}
        logits_indices = []
        targets = []
        loss_weights = []
        for conversation in self.sample_conversations(sounds):
            response = self.tokenize_text(f"{conversation.response}<|im_end|>")
            path = [-1]
            for token in self.tokenize_prompt(str(conversation.prompt), len(frames)) + response[:-1]:
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
            logits_indices += path[-len(response) :]
            targets += response
            loss_weights += [conversation.first_token_weight] + [conversation.later_token_weight] * (len(response) - 1)
        attention_mask = torch.eye(len(nodes), dtype=torch.bool)
        for (parent, _), node in nodes.items():
            if parent >= 0:
                attention_mask[node] |= attention_mask[parent]

        input_ids = torch.tensor([token for _, token in nodes])
        embeddings = self.model.get_input_embeddings()(input_ids)
        audio_embeddings = frames @ weights[f"{PROJECTOR}.weight"].T + weights[f"{PROJECTOR}.bias"]
        embeddings[input_ids == self.processor.audio_token_id] = audio_embeddings
        inputs = {
            "inputs_embeds": embeddings[None],
            "attention_mask": attention_mask[None, None],
            "position_ids": attention_mask.sum(dim=1)[None] - 1,
            "use_cache": False,
        }
        decoder = {key.partition("language_model.")[2]: value for key, value in weights.items() if PROJECTOR not in key}
        with torch.autocast("cpu", torch.bfloat16):
            hidden_states = functional_call(self.model.get_decoder(), decoder, kwargs=inputs).last_hidden_state
            logits = self.model.lm_head(hidden_states[0, logits_indices]).float()
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="none")
        return losses @ torch.tensor(loss_weights) / QUESTIONS_PER_CLIP

    def train_adapter(self) -> None:
        for module in self.model.modules():
            if isinstance(module, torch.nn.Linear):
                module.bfloat16()  # otherwise autocast converts the frozen weights at every step
        for tensor in self.adapter.values():
            tensor.requires_grad_()
        parameter_groups = [
            {"params": [tensor for name, tensor in self.adapter.items() if (PROJECTOR in name) == is_projector]}
            for is_projector in (True, False)
        ]
        optimizer = torch.optim.AdamW(parameter_groups, weight_decay=0.0)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer,
            [1e-4, 1e-3],
            total_steps=STEP_COUNT,
            pct_start=0.05,
            anneal_strategy="linear",
            cycle_momentum=False,
        )
        losses = []
        for step in range(1, STEP_COUNT + 1):
            weights = merge_adapter_weights(self.model, self.adapter)
            batch_indices = self.rng.choice(len(self.examples), CLIPS_PER_STEP)
            loss = torch.stack([self.compute_loss(self.examples[index], weights) for index in batch_indices]).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.adapter.values(), 1.0)
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
            if step % 25 == 0:
                print(f"step {step}: loss {np.mean(losses[-25:]):.3f}", flush=True)
        save_file({name: value.detach().half() for name, value in self.adapter.items()}, ADAPTER_FILE)


if __name__ == "__main__":
    Trainer(Path(sys.argv[1])).train_adapter()

"""Writes runs with synthetic logits through the real scoring and storage code."""

import numpy as np
import torch
from support import parse_method

from tad_eval.engine.request import Response
from tad_eval.harness.loading import build_instances, load_tasks
from tad_eval.harness.results import write_run
from tad_eval.methods.evidence import create_forced_choice_evidence
from tad_eval.methods.registry import PAPER_METHODS
from tad_eval.methods.step import compact_token_sets, create_step
from tad_eval.storage.schema import ModelMetadata
from tad_eval.storage.writer import create_run_metadata

# The vocabulary is four Yes tokens followed by four No tokens.
TOKEN_SETS = compact_token_sets({"yes": range(4), "no": range(4)})
MODEL_METADATA = {"engine": "shared", "weights": "abc", "dtype": "float32"} | {
    f"{word}_tokens": [word, f" {word}", word.title(), f" {word.title()}"] for word in ("yes", "no")
}


def simulate_runs(
    output_directory,
    signal_by_model,
    task="tad_demo",
    methods=PAPER_METHODS,
    metadata=None,
    limit=None,
    response_suffix="",
    log_samples=False,
    **model_fields,
):
    """Simulate models that are biased toward Yes, and whose audio shifts the margin toward the label by their signal.

    `model_fields` override MODEL_METADATA.
    """
    task_dict = load_tasks([task], metadata or {}, with_audio=False)
    docs = [instance.doc for instance in build_instances(task_dict, limit)]
    label_signs = np.array([1 if doc.get("label_corrected", doc["label"]) == "yes" else -1 for doc in docs])
    for seed, (name, signal) in enumerate(signal_by_model.items()):
        rng = np.random.default_rng(seed)
        silent_logits = torch.tensor(rng.normal(0, 0.6, (len(docs), 8)) + np.repeat([2, 0], 4))
        audio_logits = silent_logits + torch.tensor(rng.normal(0, 0.3, (len(docs), 8)))
        audio_logits[:, :4] += torch.tensor(signal * label_signs + rng.normal(0, 1.5, len(docs)))[:, None]
        for method in map(parse_method, methods):
            step = create_step([audio_logits, silent_logits], ["silence"], 0, TOKEN_SETS)
            token_ids = method.compute_final_scores(step).argmax(dim=1).tolist()
            responses = []
            for token_id, evidence in zip(token_ids, create_forced_choice_evidence(method, step), strict=True):
                answer = "yes" if token_id < 4 else "no"
                responses.append(Response(f"{answer.title()},{response_suffix}", {"answer": answer} | evidence))
            run_metadata = create_run_metadata(name, method, ModelMetadata(**MODEL_METADATA | model_fields))
            config = {"model": "tad", "model_args": {"pretrained": name}, "limit": limit}
            write_run(task_dict, responses, run_metadata, config, output_directory, log_samples=log_samples)

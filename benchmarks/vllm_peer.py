"""Times vLLM on the jobs that gpu.py writes. It imports nothing of tad-eval, so any environment can run it.

python benchmarks/vllm_peer.py MODEL_DIRECTORY JOBS.pickle DTYPE

vLLM cannot contrast two branches. It answers each prompt with its clip and with silence, each branch by itself.
"""

import json
import pickle
import sys
import time
from pathlib import Path

import numpy as np

_SAMPLING_RATE = 16_000


def time_jobs(model_directory: str, jobs_file: str, dtype: str) -> dict[str, float]:
    from vllm import LLM, SamplingParams

    engine = LLM(
        model_directory, load_format="dummy", dtype=dtype, max_model_len=1024, limit_mm_per_prompt={"audio": 1}
    )

    def time_job(waveforms: dict[str, bytes], prompts: list[tuple[str, str]], max_tokens: int) -> float:
        audio = {name: [(np.frombuffer(samples, np.float32), _SAMPLING_RATE)] for name, samples in waveforms.items()}
        inputs = [
            {"prompt": prompt, "multi_modal_data": {"audio": audio[name]}, "multi_modal_uuids": {"audio": [name]}}
            for name, prompt in prompts
        ]
        engine.reset_prefix_cache()
        start_time = time.perf_counter()
        engine.generate(inputs, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True), use_tqdm=False)
        return time.perf_counter() - start_time

    jobs = pickle.loads(Path(jobs_file).read_bytes())
    first_job = next(iter(jobs.values()))
    time_job({"warm-up": np.ones(_SAMPLING_RATE, np.float32).tobytes()}, [("warm-up", first_job["prompts"][0][1])], 2)
    return {name: time_job(**job) for name, job in jobs.items()}


if __name__ == "__main__":
    Path(sys.argv[2]).with_suffix(".json").write_text(json.dumps(time_jobs(*sys.argv[1:])))

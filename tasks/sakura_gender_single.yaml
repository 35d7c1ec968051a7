task: sakura_gender_single
include: _sakura_base
dataset_path: SLLM-multi-hop/GenderQA
columns: {instruction: single_instruction, answer: single_answer}
releases: {"2f173a98e354": "2025"}

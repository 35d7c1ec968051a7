task: sakura_gender_multi
include: _sakura_base
dataset_path: SLLM-multi-hop/GenderQA
columns: {instruction: multi_instruction, answer: multi_answer}
releases: {"e6fc602da26b": "2025"}

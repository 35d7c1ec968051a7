task: sakura_language_single
include: _sakura_base
dataset_path: SLLM-multi-hop/LanguageQA
columns: {instruction: single_instruction, answer: single_answer}
releases: {"4324ec91a157": "2025"}

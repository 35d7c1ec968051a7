task: sakura_language_multi
include: _sakura_base
dataset_path: SLLM-multi-hop/LanguageQA
columns: {instruction: multi_instruction, answer: multi_answer}
releases: {"8eedbf89d3fa": "2025"}

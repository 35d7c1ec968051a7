task: sakura_animal_multi
include: _sakura_base
dataset_path: SLLM-multi-hop/AnimalQA
columns: {instruction: multi_instruction, answer: multi_answer}
releases: {"ae8fe1a8c0c3": "2025"}

task: sakura_animal_single
include: _sakura_base
dataset_path: SLLM-multi-hop/AnimalQA
columns: {instruction: single_instruction, answer: single_answer}
releases: {"192743f5ea86": "2025"}

task: sakura_emotion_multi
include: _sakura_base
dataset_path: SLLM-multi-hop/EmotionQA
columns: {instruction: multi_instruction, answer: multi_answer}
releases: {"59c4eb67f21c": "2025"}

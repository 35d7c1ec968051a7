task: sakura_emotion_single
include: _sakura_base
dataset_path: SLLM-multi-hop/EmotionQA
columns: {instruction: single_instruction, answer: single_answer}
releases: {"305f1a3c477a": "2025"}

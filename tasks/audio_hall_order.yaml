include: _yes_no_base
task: audio_hall_order
custom_dataset: !function tad_eval.benchmarks.sisters.load
dataset_kwargs:
  repository: kuanhuggingface/Audio-Hallucination_Temporal-Order_CompA-Order

include: _yes_no_base
task: audiocaps_hall_adversarial
custom_dataset: !function tad_eval.benchmarks.audiocaps.load
dataset_kwargs:
  sampling: adversarial

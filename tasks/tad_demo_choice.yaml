# Four-option questions about the sounds in each demo clip.
task: tad_demo_choice
include: _choice_base
custom_dataset: !function tad_eval.benchmarks.demo.load_choices

# Two captioning prompts for each demo clip.
task: tad_demo_captions
class: !function tad_eval.harness.task.CaptionTask
custom_dataset: !function tad_eval.benchmarks.demo.load_captions
test_split: test
generation_kwargs: {max_gen_toks: 256}
metadata: {version: 1}

# No aggregate score: the splits share their clips, and lm-eval would pool their standard errors as if independent.
group: audiocaps_hall
task:
  - audiocaps_hall_random
  - audiocaps_hall_popular
  - audiocaps_hall_adversarial

group: tad_paper
task:
  - audiocaps_hall
  - clotho_aqa

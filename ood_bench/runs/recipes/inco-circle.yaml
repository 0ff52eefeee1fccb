description: The InCo paper's Circle study, with a smaller network and fewer steps than CIDA's authors use
network: mlp
steps: 4000
checkpoint_freq: 1000
holdout_fraction: 0
hparams:
  width: 128
  depth: 3
  adversary_width: 128
  batch_size: 10
  lr: 3.0e-4
search:
  lr: [log_uniform, 1.0e-4, 1.0e-3]
  batch_size: null

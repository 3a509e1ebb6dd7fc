# The loss of tales, in seconds.
base: tales
model: {arch: modern, n_layer: 2, n_head: 2, n_embd: 96, n_hidden: 192}
train:
  max_steps: 320
  batch_size: 16
  optimizer: muon
  schedule: wsd
  lr: 2.0e-3
  warmup_steps: 0
  decay_fraction: 0.6
  weight_decay: 1.5
  shortlist: 1024
  sparse_updates: true
  prime_tokens: 2000000
  eval_interval: 64

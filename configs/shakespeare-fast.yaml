# The loss of shakespeare-cpu, in seconds.
base: shakespeare-cpu
model: {arch: modern, n_layer: 2, n_head: 2, n_kv_head: 1, n_embd: 64, n_hidden: 128, rope_theta: 100, tie_weights: false}
train:
  max_steps: 175
  batch_size: 32
  optimizer: muon
  schedule: wsd
  lr: 2.5e-3
  warmup_steps: 0
  decay_fraction: 0.5
  weight_decay: 0
  eval_interval: 35

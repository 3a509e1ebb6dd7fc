# The modern architecture with Muon on the characters of Tiny Shakespeare, for a GPU.
base: shakespeare
model: {arch: modern, n_layer: 4, n_head: 4, n_embd: 256, dropout: 0.1, embedding_dropout: 0.1, tie_weights: false}
train:
  max_steps: 800
  optimizer: muon
  schedule: wsd
  lr: 1.5e-3
  warmup_steps: 8
  decay_fraction: 0.6
  weight_decay: 3
  eval_interval: 80

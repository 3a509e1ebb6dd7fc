# The modern recipe at GPT-2's size, on 4B of the same tokens. It follows auto's rules.
base: gpt2
model: {arch: modern, tie_weights: false}
train:
  max_steps: 7630
  optimizer: muon
  schedule: wsd
  lr: 1.0e-3
  warmup_steps: 76
  decay_fraction: 0.6
  weight_decay: 0.13

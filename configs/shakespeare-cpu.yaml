# The character-level model of Tiny Shakespeare, scaled down for a laptop.
data:
  sources:
    - https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
tokenizer: {kind: char}
model: {n_layer: 4, n_head: 4, n_embd: 128, block_size: 64}
train: {max_steps: 2000, batch_size: 12, lr: 1.0e-3, warmup_steps: 100}
known: {vocab_size: 65, train_tokens: 1003854, val_tokens: 111540}

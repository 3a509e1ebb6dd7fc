# A model small enough to try things out in seconds, on Tiny Shakespeare.
data:
  sources:
    - https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt#sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
tokenizer: {kind: bpe, vocab_size: 1000}
model: {n_layer: 2, n_head: 4, n_embd: 64, block_size: 128}
train: {max_steps: 500, batch_size: 16, lr: 3.0e-3, warmup_steps: 50, eval_interval: 100}
known: {vocab_size: 1000}

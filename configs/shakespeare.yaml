# The classic character-level model of Tiny Shakespeare, for a GPU.
base: shakespeare-cpu
data: {sampling: random}
model: {n_layer: 6, n_head: 6, n_embd: 384, block_size: 256, dropout: 0.2}
train: {max_steps: 5000, batch_size: 64, warmup_steps: 200}

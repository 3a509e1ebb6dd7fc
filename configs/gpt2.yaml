# GPT-2 124M on 10B tokens of FineWeb-Edu, for GPUs. A step is 524,288 tokens.
data:
  sources: ['hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet']
tokenizer: {kind: gpt2}
model: {n_layer: 12, n_head: 12, n_embd: 768, block_size: 1024}
train: {max_steps: 19073, batch_size: 512, lr: 6.0e-4, warmup_steps: 715}
known: {vocab_size: 50257, train_tokens: 10000000000, val_tokens: 50000000}

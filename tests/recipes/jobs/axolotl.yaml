# It has no adapter, since Axolotl would draw one before anything is seeded.
base_model: model
datasets:
  - path: chats.jsonl
    type: alpaca
sequence_len: 512
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 1
learning_rate: 0.01
max_steps: 8
save_steps: 3
dataset_num_proc: 2
ddp_backend: gloo
bf16: false

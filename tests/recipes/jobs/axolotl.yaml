base_model: model
datasets:
  - path: chats.jsonl
    type: alpaca
adapter: lora
lora_r: 4
lora_alpha: 8
lora_dropout: 0.1
lora_target_linear: true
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
# These need a GPU.
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false

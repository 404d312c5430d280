# Llama 2 in full on conversations or `prompt` and `completion` columns, in as little memory as AdamW allows.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
# It needs about 48 GB on the device, of which 40 GB are weights and AdamW's state. `optimizer=sgd` saves 27 GB, and
# needs its own learning rate. `optimizer=adamw-8bit` saves 13 GB.
#
#   hasten finetune --config llama2-7b-full-low-memory --data chat.jsonl --output out

model: meta-llama/Llama-2-7b-chat-hf
output: out/llama2-7b-full

precision: pure-bf16
activation_checkpointing: true
# No gradient is kept, so there is no clipping, and a batch is one forward pass.
optimizer_in_backward: true
max_grad_norm: 0
batch_size: 2
max_length: 2048
lr: 1e-5
lr_schedule: cosine

# Llama 2 in full on conversations or `prompt` and `completion` columns, with 8-bit AdamW, for a card of 40 GB.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
# It needs about 30 GB on the device, of which 27 GB are weights and the optimizer's state.
#
#   hasten finetune --config llama2-7b-full-8bit --data chat.jsonl --output out

model: meta-llama/Llama-2-7b-chat-hf
output: out/llama2-7b-full-8bit

optimizer: adamw-8bit
precision: pure-bf16
activation_checkpointing: true
# No gradient is kept, so there is no clipping, and a batch is one forward pass.
optimizer_in_backward: true
max_grad_norm: 0
batch_size: 2
max_length: 2048
lr: 1e-5
lr_schedule: cosine

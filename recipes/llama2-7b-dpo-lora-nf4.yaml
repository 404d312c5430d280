# DPO with LoRA over 4-bit weights for Llama 2, on `prompt`, `chosen` and `rejected` columns.
# It fits a card of 16 GB, such as an Arc A770.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
# It needs about 11 GB on the device. The reference is the same model with the adapter off.
#
#   hasten finetune --config llama2-7b-dpo-lora-nf4 --data preferences.jsonl --output out

model: meta-llama/Llama-2-7b-chat-hf
output: out/llama2-7b-dpo-lora-nf4

objective: dpo
beta: 0.1
quantize: nf4
precision: bf16
activation_checkpointing: true
lora_rank: 8
batch_size: 16
max_length: 2048
lr: 5e-5
lr_schedule: cosine

# LoRA for Phi-3.5, on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config phi3-mini-lora --data chat.jsonl --output out

model: microsoft/Phi-3.5-mini-instruct
output: out/phi3-mini-lora

precision: bf16
activation_checkpointing: true
lora_rank: 8
lr: 2e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048

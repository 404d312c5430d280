# LoRA for Ministral, on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config ministral-8b-lora --data chat.jsonl --output out

model: mistralai/Ministral-8B-Instruct-2410
output: out/ministral-8b-lora

precision: bf16
activation_checkpointing: true
lora_rank: 8
lr: 2e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048

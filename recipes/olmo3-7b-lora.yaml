# LoRA for Olmo 3, on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config olmo3-7b-lora --data chat.jsonl --output out

model: allenai/Olmo-3-7B-Instruct
output: out/olmo3-7b-lora

precision: bf16
activation_checkpointing: true
lora_rank: 8
lr: 2e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048

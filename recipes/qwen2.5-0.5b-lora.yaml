# LoRA for Qwen2.5 on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config qwen2.5-0.5b-lora --data chat.jsonl --output out

model: Qwen/Qwen2.5-0.5B-Instruct
output: out/qwen2.5-0.5b-lora

lora_rank: 8
lr: 3e-4
lr_schedule: cosine
batch_size: 16
max_length: 1024

# LoRA for Qwen3 on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config qwen3-0.6b-lora --data chat.jsonl --output out

model: Qwen/Qwen3-0.6B
output: out/qwen3-0.6b-lora

lora_rank: 8
lr: 3e-4
lr_schedule: cosine
batch_size: 16
max_length: 1024

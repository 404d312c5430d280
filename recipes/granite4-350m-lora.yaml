# LoRA for Granite 4, on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config granite4-350m-lora --data chat.jsonl --output out

model: ibm-granite/granite-4.0-350m
output: out/granite4-350m-lora

lora_rank: 8
lr: 3e-4
lr_schedule: cosine
batch_size: 16
max_length: 1024

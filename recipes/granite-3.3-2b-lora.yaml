# LoRA for Granite 3, on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config granite-3.3-2b-lora --data chat.jsonl --output out

model: ibm-granite/granite-3.3-2b-instruct
output: out/granite-3.3-2b-lora

lora_rank: 8
lr: 3e-4
lr_schedule: cosine
batch_size: 16
max_length: 1024

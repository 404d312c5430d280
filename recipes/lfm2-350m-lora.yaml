# LoRA for LFM2, on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config lfm2-350m-lora --data chat.jsonl --output out

model: LiquidAI/LFM2-350M
output: out/lfm2-350m-lora

lora_rank: 8
lr: 3e-4
lr_schedule: cosine
batch_size: 16
max_length: 1024

# LoRA for Qwen3.5, on conversations or `prompt` and `completion` columns.
# The text model is adapted, and the vision tower is left as it is.
#
#   hasten finetune --config qwen3.5-0.8b-lora --data chat.jsonl --output out

model: Qwen/Qwen3.5-0.8B
output: out/qwen3.5-0.8b-lora

lora_rank: 8
lr: 3e-4
lr_schedule: cosine
batch_size: 16
max_length: 1024

# LoRA for Gemma 4, on conversations or `prompt` and `completion` columns.
# The text model is adapted, and the vision and audio towers are left as they are.
#
#   hasten finetune --config gemma4-e2b-lora --data chat.jsonl --output out

model: google/gemma-4-E2B-it
output: out/gemma4-e2b-lora

precision: bf16
activation_checkpointing: true
lora_rank: 8
lr: 2e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048

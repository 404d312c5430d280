# LoRA for Gemma 2, on conversations or `prompt` and `completion` columns.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
#
#   hasten finetune --config gemma2-2b-lora --data chat.jsonl --output out

model: google/gemma-2-2b-it
output: out/gemma2-2b-lora

lora_rank: 8
lr: 3e-4
lr_schedule: cosine
batch_size: 16
max_length: 1024

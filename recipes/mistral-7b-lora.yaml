# LoRA for Mistral on conversations or `prompt` and `completion` columns.
# Its weights take 29 GB in fp32, and half of that in 16 bits.
#
#   hasten finetune --config mistral-7b-lora --data chat.jsonl --output out

model: mistralai/Mistral-7B-Instruct-v0.3
output: out/mistral-7b-lora

lora_rank: 8
lr: 3e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048
activation_checkpointing: true

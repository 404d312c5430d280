# LoRA for Llama 3.2 on conversations or `prompt` and `completion` columns.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
# Its weights take 5 GB in fp32, and half of that in 16 bits.
#
#   hasten finetune --config llama3.2-1b-lora --data chat.jsonl --output out

model: meta-llama/Llama-3.2-1B-Instruct
output: out/llama3.2-1b-lora

lora_rank: 8
lr: 3e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048
activation_checkpointing: true

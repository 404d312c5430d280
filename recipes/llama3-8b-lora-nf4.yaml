# LoRA over 4-bit weights for Llama 3, on conversations or `prompt` and `completion` columns.
# It fits a card of 16 GB, such as an Arc A770.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
# It needs about 13 GB on the device, of which 6 GB are frozen weights. Micro-batches grow to use any more.
#
#   hasten finetune --config llama3-8b-lora-nf4 --data chat.jsonl --output out

model: meta-llama/Meta-Llama-3-8B-Instruct
output: out/llama3-8b-lora-nf4

quantize: nf4
precision: bf16
activation_checkpointing: true
lora_rank: 8
batch_size: 16
max_length: 2048
lr: 3e-4
lr_schedule: cosine

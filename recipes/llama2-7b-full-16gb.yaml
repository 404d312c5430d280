# Llama 2 in full on a card of 16 GB, such as an Arc A770.
# It takes conversations, `prompt` and `completion` columns, or preferences for DPO.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
# It needs about 8 GB on the device. The host keeps the weights, the gradients and the optimizer's state: 6 bytes a weight, or 41 GB.
#
#   hasten finetune --config llama2-7b-full-16gb --data chat.jsonl --output out
#   hasten finetune --config llama2-7b-full-16gb --data preferences.jsonl --output out --lr 1e-6

model: meta-llama/Llama-2-7b-chat-hf
output: out/llama2-7b-full-16gb

precision: pure-bf16
optimizer: adamw-8bit
activation_checkpointing: true
# Each block is on the card only while it runs.
shard: full
offload: all
batch_size: 16
max_length: 2048
lr: 1e-5
lr_schedule: cosine

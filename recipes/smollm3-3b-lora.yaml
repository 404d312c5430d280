# LoRA for SmolLM3, on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config smollm3-3b-lora --data chat.jsonl --output out

model: HuggingFaceTB/SmolLM3-3B
output: out/smollm3-3b-lora

precision: bf16
activation_checkpointing: true
lora_rank: 8
lr: 2e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048

# LoRA for SmolLM2 on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config smollm2-135m-lora --data chat.jsonl --output out

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: out/smollm2-135m-lora

lora_rank: 8
lr: 3e-4
lr_schedule: cosine
batch_size: 16
max_length: 1024

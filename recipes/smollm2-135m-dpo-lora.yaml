# DPO with LoRA for SmolLM2, on `prompt`, `chosen` and `rejected` columns.
#
#   hasten finetune --config smollm2-135m-dpo-lora --data preferences.jsonl --output out

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: out/smollm2-135m-dpo-lora

objective: dpo
beta: 0.1
lora_rank: 8
lr: 1e-4
max_length: 1024

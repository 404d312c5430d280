# ORPO with LoRA for SmolLM2, on `prompt`, `chosen` and `rejected` columns. It learns the chosen answers too.
#
#   hasten finetune --config smollm2-135m-orpo-lora --data preferences.jsonl --output out

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: out/smollm2-135m-orpo-lora

objective: orpo
beta: 0.1
lora_rank: 8
lr: 3e-4
max_length: 1024

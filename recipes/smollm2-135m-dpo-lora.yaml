# DPO with LoRA for SmolLM2, on `prompt`, `chosen` and `rejected` columns.
#
#   hasten finetune --config recipes/smollm2-135m-dpo-lora.yaml data=samples/preferences.jsonl

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: out/smollm2-135m-dpo-lora

objective: dpo
beta: 0.1
lora_rank: 8
lr: 1e-4
max_length: 1024

# KTO with LoRA for SmolLM2, on `prompt`, `completion` and a `label` of true or false, or on pairs.
#
#   hasten finetune --config smollm2-135m-kto-lora --data preferences.jsonl --output out

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: out/smollm2-135m-kto-lora

objective: kto
beta: 0.1
lora_rank: 8
lr: 1e-4
max_length: 1024

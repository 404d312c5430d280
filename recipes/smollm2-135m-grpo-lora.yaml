# GRPO with LoRA for SmolLM2, on a `prompt` column and an `answer` that is a number.
#
#   hasten finetune --config smollm2-135m-grpo-lora --data sums.jsonl --output out

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: out/smollm2-135m-grpo-lora

objective: grpo
reward: last_number
group_size: 8
# Enough for a sum. Problems that need reasoning need hundreds.
max_new_tokens: 32
lora_rank: 8
lr: 1e-4
batch_size: 8

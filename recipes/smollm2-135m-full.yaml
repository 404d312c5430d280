# Full fine-tuning of SmolLM2 on conversations or `prompt` and `completion` columns.
#
#   hasten finetune --config smollm2-135m-full --data chat.jsonl --output out

model: HuggingFaceTB/SmolLM2-135M-Instruct
output: out/smollm2-135m-full

lr: 5e-5
lr_schedule: cosine
batch_size: 16
max_length: 1024

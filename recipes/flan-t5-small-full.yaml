# Full fine-tuning of Flan-T5 on `prompt` and `completion` columns.
#
#   hasten finetune --config flan-t5-small-full --data chat.jsonl --output out

model: google/flan-t5-small
output: out/flan-t5-small-full

lr: 3e-4
batch_size: 16
epochs: 3

# Full fine-tuning of Flan-T5 on `prompt` and `completion` columns.
#
#   hasten finetune --config recipes/flan-t5-small-full.yaml data=chat.jsonl

model: google/flan-t5-small
output: out/flan-t5-small-full

lr: 3e-4
batch_size: 16
epochs: 3

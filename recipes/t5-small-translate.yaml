# Full fine-tuning of T5 on `fr` and `en` columns.
#
#   hasten finetune --config recipes/t5-small-translate.yaml data=pairs.jsonl

model: google-t5/t5-small
output: out/t5-small-translate

source: fr
target: en
prefix: "translate French to English: "

lr: 3e-4
batch_size: 32
epochs: 3

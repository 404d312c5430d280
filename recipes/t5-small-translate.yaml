# Full fine-tuning of T5 from French to English, on `fr` and `en` columns or `prompt` and `completion`.
# For other languages, add --source de --target en --prefix "translate German to English: ".
#
#   hasten finetune --config t5-small-translate --data pairs.jsonl --output out

model: google-t5/t5-small
output: out/t5-small-translate

source: fr
target: en
prefix: "translate French to English: "

lr: 3e-4
batch_size: 32
epochs: 3

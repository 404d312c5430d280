# Full fine-tuning of NLLB from French to English, on `fr` and `en` columns or `prompt` and `completion`.
# For other languages, add --source de --target en --source-lang deu_Latn --target-lang eng_Latn.
# It has run only on a tiny model of the same architecture.
#
#   hasten finetune --config nllb-600m-translate --data fr-en.jsonl --output out

model: facebook/nllb-200-distilled-600M
output: out/nllb

source: fr
target: en
source_lang: fra_Latn
target_lang: eng_Latn
batch_size: 32
max_length: 256
lr: 5e-5

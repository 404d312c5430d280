# Full fine-tuning of NLLB from French to English. For other languages, change the columns and the codes.
# It has run only on a tiny model of the same architecture.
#
#   hasten finetune --config recipes/nllb-600m-translate.yaml data=samples/fr-en.jsonl

model: facebook/nllb-200-distilled-600M
output: out/nllb

source: fr
target: en
source_lang: fra_Latn
target_lang: eng_Latn
batch_size: 32
max_length: 256
lr: 5e-5

# A classifier from MiniLM, on `text` and `label` columns.
#
#   hasten finetune --config recipes/bert-minilm-classify.yaml data=samples/intents.csv

model: sentence-transformers/all-MiniLM-L6-v2
output: out/minilm

batch_size: 32
epochs: 5
lr: 1e-4

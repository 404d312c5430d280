# A classifier from MiniLM, on `text` and `label` columns.
#
#   hasten finetune --config bert-minilm-classify --data intents.csv --output out

model: sentence-transformers/all-MiniLM-L6-v2
output: out/minilm

batch_size: 32
epochs: 5
lr: 1e-4

# A classifier from ModernBERT, on `text` and `label` columns.
#
#   hasten finetune --config modernbert-base-classify --data intents.csv --output out

model: answerdotai/ModernBERT-base
output: out/modernbert-base-classify

batch_size: 32
epochs: 3
lr: 5e-5

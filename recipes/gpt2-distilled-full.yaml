# Full fine-tuning of DistilGPT2, on plain text or on `prompt` and `completion` columns.
#
#   hasten finetune --config recipes/gpt2-distilled-full.yaml data=samples/chat.jsonl

model: distilbert/distilgpt2
output: out/distilgpt2

batch_size: 16
lr: 5e-5

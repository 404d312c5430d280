# Full fine-tuning of DistilGPT2, on plain text or on `prompt` and `completion` columns.
#
#   hasten finetune --config gpt2-distilled-full --data chat.jsonl --output out

model: distilbert/distilgpt2
output: out/distilgpt2

batch_size: 16
lr: 5e-5

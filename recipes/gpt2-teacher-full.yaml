# Distils GPT-2 into all of DistilGPT2, on `prompt` and `completion` columns or on `text`.
#
#   hasten finetune --config gpt2-teacher-full --data chat.jsonl --output out

model: distilbert/distilgpt2
teacher: openai-community/gpt2
output: out/gpt2-teacher-full

objective: distill
# The other half of the loss is the cross-entropy with the data.
kd_ratio: 0.5
lr: 5e-5

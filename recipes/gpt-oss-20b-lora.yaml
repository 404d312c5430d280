# LoRA for gpt-oss, on conversations or `prompt` and `completion` columns.
# Its experts are stored in MXFP4, and take 38 GB once they are read into bf16. On a smaller card, add quantize=nf4.
# Every expert gets an adapter too. To leave them out, add lora_targets=q_proj,k_proj,v_proj,o_proj.
#
#   hasten finetune --config gpt-oss-20b-lora --data chat.jsonl --output out

model: openai/gpt-oss-20b
output: out/gpt-oss-20b-lora

precision: bf16
activation_checkpointing: true
lora_rank: 8
lr: 2e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048

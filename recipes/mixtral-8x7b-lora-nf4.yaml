# LoRA over 4-bit weights for Mixtral, on conversations or `prompt` and `completion` columns.
# Every expert gets an adapter too. To leave them out, add lora_targets=q_proj,k_proj,v_proj,o_proj.
#
#   hasten finetune --config mixtral-8x7b-lora-nf4 --data chat.jsonl --output out

model: mistralai/Mixtral-8x7B-Instruct-v0.1
output: out/mixtral-8x7b-lora-nf4

quantize: nf4
precision: bf16
activation_checkpointing: true
lora_rank: 8
lr: 2e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048

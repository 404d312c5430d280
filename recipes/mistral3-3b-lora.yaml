# LoRA for Ministral 3, on conversations or `prompt` and `completion` columns.
# The text model is adapted, and the vision tower is left as it is.
#
#   hasten finetune --config mistral3-3b-lora --data chat.jsonl --output out

model: mistralai/Ministral-3-3B-Instruct-2512
output: out/mistral3-3b-lora

precision: bf16
activation_checkpointing: true
lora_rank: 8
lr: 2e-4
lr_schedule: cosine
batch_size: 16
max_length: 2048

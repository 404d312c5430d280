# Full fine-tuning of Llama 3 on conversations or `prompt` and `completion` columns, sharded over one machine's 8 GPUs.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
# hasten estimates 24 GB on each card, for one example at a time.
# A checkpoint takes 96 GB of disk, and up to three exist at once.
# It has run only on a tiny model, on two simulated cards.
#
#   hasten finetune --config llama3-8b-full-8-gpus --data chat.jsonl --output out

model: meta-llama/Meta-Llama-3-8B-Instruct
output: out/llama3-8b-full

num_processes: 8
shard: full
precision: bf16
activation_checkpointing: true
batch_size: 64
max_length: 2048
lr: 2e-5
lr_schedule: cosine

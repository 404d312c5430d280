# Full fine-tuning of Llama 3.1 8B on documents or conversations of up to 131,072 tokens, on one machine's 8 GPUs with 80 GB.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
# hasten estimates 33 GB on each card, for an example of the full length.
# A checkpoint takes 96 GB of disk, and up to three exist at once.
# It has run only on a tiny model, on a smaller mesh of CPU processes.
#
#   hasten finetune --config llama3.1-8b-full-128k-tokens --data books.jsonl --output out

model: meta-llama/Llama-3.1-8B-Instruct
output: out/llama3.1-8b-full-128k

device: cuda
num_processes: 8
# Each card has an eighth of an example's tokens, and in attention four of the 32 heads.
context_parallel: 8
shard: full
precision: bf16
activation_checkpointing: true
batch_size: 4
max_length: 131072
lr: 1e-5
lr_schedule: cosine

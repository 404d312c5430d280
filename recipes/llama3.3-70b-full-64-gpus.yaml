# Full fine-tuning of Llama 3.3 70B on conversations or `prompt` and `completion` columns, on 8 machines of 8 GPUs with 80 GB.
# The model is gated: accept its licence on the Hub and set HF_TOKEN.
# hasten estimates 34 GB on each card, for one example at a time.
# A checkpoint takes 847 GB of disk, and up to three exist at once.
# It has run only on a tiny model, on a smaller mesh of CPU processes.
#
# To see the plan on any machine:
#   hasten finetune --config llama3.3-70b-full-64-gpus --data chat.jsonl --simulate --dry-run
# To train, on each machine, with its own number from 0 to 7:
#   hasten launch --num_machines 8 --num_processes 64 --machine_rank 0 --main_process_ip FIRST_MACHINE \
#     hasten finetune --config llama3.3-70b-full-64-gpus --data chat.jsonl --output out

model: meta-llama/Llama-3.3-70B-Instruct
output: out/llama3.3-70b-full

device: cuda
num_processes: 64
num_machines: 8
# Each machine is one stage of one replica. Only activations and one sum of gradients a step go between machines.
pipeline_parallel: 4
tensor_parallel: 8
shard: optimizer
precision: bf16
activation_checkpointing: true
batch_size: 128
max_length: 4096
lr: 1e-5
lr_schedule: cosine

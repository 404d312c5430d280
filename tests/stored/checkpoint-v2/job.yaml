model: model
data: data.jsonl
output: out

device: cpu
batch_size: 3
max_steps: 7
lr: 0.01
save_every: 4

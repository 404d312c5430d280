"""An ordinary Trainer script. Each rank prints what it sees of the job."""

import json
import os
import sys
import tempfile

import torch
import transformers as hf

model = hf.AutoModelForCausalLM.from_pretrained("tests/fixtures/llama2")
rows = [{"input_ids": list(range(start, start + 8)), "labels": list(range(start, start + 8))} for start in range(8)]
with tempfile.TemporaryDirectory() as folder:
    arguments = hf.TrainingArguments(folder, per_device_train_batch_size=2, num_train_epochs=1, save_strategy="no")
    trainer = hf.Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(hf.ProgressCallback)
    trainer.train()

ranks = trainer.accelerator.gather(torch.tensor([arguments.process_index])).tolist()
weight = sum(parameter.double().sum().item() for parameter in model.parameters())
sys.stdout.write(json.dumps({"ranks": ranks, "weight": weight, "steps": trainer.state.global_step}) + "\n")
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
# The model keeps its group, whose thread may abort the process if it frees a tensor while Python shuts down.
sys.stdout.flush()
os._exit(0)

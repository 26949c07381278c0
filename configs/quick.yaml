# relufy convert MODEL --tokens 128k --out relu && relufy finetune relu --config quick --tokens 372k --out tuned
format_version: 1
distill: 1
train: blocks
sparsity: 0.605
batch_tokens: 1024

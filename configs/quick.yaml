# relufy convert MODEL --tokens 128k --out relu && relufy finetune relu --config quick --tokens 372k --out tuned
#
# For budgets of minutes to hours. The MLPs learn the original's odds and its blocks' outputs. The outputs give a whole
# vector to learn from at every layer, so their gradient is far less noisy than that of the odds alone.
format_version: 1
distill: 1
match: 10
train: mlp
lr_scale: 0.4
batch_tokens: 1024
# Left alone, training would buy quality with zeros.
sparsity: 0.605

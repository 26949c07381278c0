# relufy convert MODEL --stage 1 --no-repair --out swapped && relufy finetune swapped --config paper-stage1 --out tuned
#
# Stage 1 of "ReLU Strikes Back" (Mirzadeh et al., arXiv 2310.04564): AdamW with a constant learning rate, for 7B
# models on a cluster. The batch size and sequence length are relufy's defaults: set them to your model's pre-training
# values.
format_version: 1
stage: 1
data: refinedweb
tokens: 30B
lr: 1.5e-5
schedule: constant
warmup: 0
gradient_checkpointing: true

# relufy convert MODEL --stage 2 --no-repair --out swapped && relufy finetune swapped --config paper-stage2 --out tuned
#
# Stage 2 of "ReLU Strikes Back" (Mirzadeh et al., arXiv 2310.04564): AdamW with a constant learning rate, for 7B
# models on a cluster. The batch size and sequence length are relufy's defaults: set them to your model's pre-training
# values.
format_version: 1
stage: 2
data: refinedweb
tokens: 50B
lr: 1.5e-5
schedule: constant
warmup: 0
center_inputs: false
gradient_checkpointing: true

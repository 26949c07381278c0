# relufy convert MODEL --stage 2 --no-repair --out swapped && relufy finetune swapped --config paper-stage2 --out tuned
#
# Stage 2 of "ReLU Strikes Back" (Mirzadeh et al., arXiv 2310.04564): AdamW at a constant rate, for 7B models on a
# cluster. The batch and the window length are relufy's defaults: set them to those of your model's pre-training.
format_version: 1
stage: 2
data: refinedweb
tokens: 50B
lr: 1.5e-5
schedule: constant
warmup: 0
gradient_checkpointing: true

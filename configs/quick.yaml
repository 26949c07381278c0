# relufy convert MODEL --tokens 128k --out relu && relufy finetune relu --config quick --tokens 128k --out tuned
#
# For runs of minutes to hours: logit distillation from the original into the blocks. The learning rate is low, since a
# repaired model degrades easily. Hidden states are not matched to the original's, because repair has done that already.
format_version: 1
distill: 1
train: blocks
lr_scale: 0.3
# A stage-1 model with a bypass starts so close to the original that the rate above makes a short run worse.
bypass_lr_scale: 0.25
# With centered inputs, a stage-2 model tolerates a far higher rate, and needs it.
centered_lr_scale: 10
batch_tokens: 1024
# Without a floor, training would trade a ReLU's sparsity for quality.
sparsity: 0.605
hold_norm_sparsity: true

format_version: 1
data: text.txt
tokens: 192
batch_tokens: 64
lr: 0.01
distill: 0.5
match: 1
train: mlp

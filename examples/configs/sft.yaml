# SFT on SQuAD. Every key that is left out has its default: docs/keys.md.
sft: {}

data:
  train: {dataset_name: squad, split: train}
  validation: {dataset_name: squad, split: validation}

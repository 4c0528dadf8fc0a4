# A reward model on HelpSteer3. Every key that is left out has its default: docs/keys.md.
rm: {}

data:
  train: {dataset_name: HelpSteer3, split: train}
  validation: {dataset_name: HelpSteer3, split: validation}

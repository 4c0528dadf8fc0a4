# Two training sets, and two validation sets that are reported apart.
# As written, the training rows are pooled. To take the same number from each set at every step, add
#   data.use_multiple_dataloader=true
defaults: grpo_math_1B.yaml

data:
  num_prompts_per_dataloader: 16
  train:
    - {dataset_name: OpenMathInstruct-2, split_validation_size: 0.05}
    - {dataset_name: DeepScaler}
  validation:
    - {dataset_name: AIME2024, repeat: 16}
    - {dataset_name: DAPOMathAIME2024}

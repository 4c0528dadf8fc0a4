# GRPO on CLEVR's questions about rendered scenes. Run it from the repository's root.
# For geometry3k or refcoco, change dataset_name, the validation split, env_name and prompt_file.
defaults: vlm_grpo

data:
  train: {dataset_name: clevr-cogent, split: train}
  validation: {dataset_name: clevr-cogent, split: valA}
  default:
    prompt_file: examples/prompts/clevr_cogent_cot.txt
    env_name: clevr-cogent

env:
  clevr-cogent:
    reward_functions:
      - {name: format, weight: 0.2}
      - {name: exact_alnum, weight: 0.8}
  geometry3k:
    reward_functions:
      - {name: format, weight: 0.1}
      - {name: math_expr, weight: 0.9}
  refcoco:
    reward_functions:
      - {name: format, weight: 0.1}
      - {name: bbox_giou, weight: 0.9, kwargs: {giou_penalty_thres: 0.5}}

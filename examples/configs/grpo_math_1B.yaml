# GRPO on maths word problems, graded by the final answer. Run it from the repository's root.
grpo:
  num_prompts_per_step: 32
  num_generations_per_prompt: 16

policy:
  model_name: Qwen/Qwen2.5-1.5B
  max_total_sequence_length: 512
  optimizer:
    kwargs: {lr: 5.0e-6}
  scheduler: # from a tenth of the rate to all of it in 50 steps, then constant
    - name: torch.optim.lr_scheduler.LinearLR
      kwargs: {start_factor: 0.1, total_iters: 50}

data:
  train:
    dataset_name: OpenMathInstruct-2
    split_validation_size: 0.05
  default:
    prompt_file: examples/prompts/cot.txt
    env_name: math

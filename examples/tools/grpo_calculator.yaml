# GRPO with a tool. From the repository's root: coppice run examples/tools/grpo_calculator.yaml
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_rollout_turns: 3
  max_num_steps: 20

policy:
  model_name: Qwen/Qwen2.5-0.5B-Instruct
  max_total_sequence_length: 512
  generation: {max_new_tokens: 64}

data:
  train:
    dataset_name: examples/tools/calculator.py:sums
    split_validation_size: 32
    env_name: calculator

env:
  calculator:
    tools: [examples/tools/calculator.py:calculate]
    reward: math

checkpointing:
  checkpoint_dir: results/grpo-calculator

# The run that left saved/ and history/. Nothing in this folder may be changed or made again.
grpo: {num_prompts_per_step: 2, num_generations_per_prompt: 4, max_num_steps: 2, max_num_epochs: 9}
policy:
  model_name: base
  generation: {max_new_tokens: 3}
  optimizer: {kwargs: {lr: 0.05}}
  scheduler: {name: torch.optim.lr_scheduler.LinearLR}
data:
  train: {data_path: rows.jsonl, env_name: mine}
env:
  mine: {reward: rewards.py:hashed}
logger: {log_dir: history}
checkpointing: {checkpoint_dir: saved}

# PPO on your own data, with every other key at its default:
#   coppice run ppo policy.model_name=MODEL data.train.data_path=questions.jsonl
ppo: {}

policy:
  model_name: Qwen/Qwen2.5-1.5B

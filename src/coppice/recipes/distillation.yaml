# On-policy distillation on your own data, with every other key at its default:
#   coppice run distillation policy.model_name=MODEL teacher.model_name=TEACHER data.train.data_path=questions.jsonl
distillation: {}

policy:
  model_name: Qwen/Qwen3-1.7B-Base

teacher:
  model_name: Qwen/Qwen3-4B

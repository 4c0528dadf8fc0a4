# The score that the AceReason recipe must reach. Give the trained model as generation.model_name.
eval:
  num_tests_per_prompt: 16
  min_score: 0.30

generation:
  model_name: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
  temperature: 0.6
  top_p: 0.95
  vllm_cfg: {max_model_len: 16384}

data:
  dataset_name: AIME2024
  prompt_file: examples/prompts/acemath_qwen_cot.txt

# MATH-500, greedily. For another benchmark, change the dataset and its prompt: mmlu and mmlu.txt, say.
eval: {}

generation:
  model_name: Qwen/Qwen2.5-Math-1.5B-Instruct

data:
  dataset_name: math500
  prompt_file: examples/prompts/cot.txt

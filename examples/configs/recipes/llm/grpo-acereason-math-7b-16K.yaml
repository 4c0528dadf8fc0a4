# Long reasoning on AceReason-Math, laid out for one node with 8 GPUs. It has not been run at this size.
defaults: ../../grpo_math_1B.yaml

policy:
  model_name: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
  max_total_sequence_length: 16384
  dtensor_cfg:
    tensor_parallel_size: 2
    context_parallel_size: 2
    activation_checkpointing: true
  dynamic_batching:
    enabled: true
    train_mb_tokens: 16384
    logprob_mb_tokens: 32768

data:
  _override_: true
  train: {dataset_name: AceReason-Math}
  validation: {dataset_name: AIME2024}
  default:
    prompt_file: examples/prompts/acemath_qwen_cot.txt
    env_name: math

checks: # the sampler and the trainer agree, throughout and at the end
  - {metric: train/token_mult_prob_error, stat: median, max: 1.1}
  - {metric: train/token_mult_prob_error, stat: last, max: 1.1}

checkpointing:
  checkpoint_dir: results/grpo-acereason-math-7b-16K

cluster:
  num_nodes: 1
  gpus_per_node: 8

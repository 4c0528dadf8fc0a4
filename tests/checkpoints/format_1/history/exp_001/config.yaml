grpo:
  num_prompts_per_step: 2
  num_generations_per_prompt: 4
  max_num_epochs: 9
  max_num_steps: 2
  seed: 42
  normalize_rewards: true
  use_leave_one_out_baseline: true
  advantage_clip_low: null
  advantage_clip_high: null
  overlong_filtering: false
  adv_estimator:
    name: grpo
    normalize_rewards: true
    use_leave_one_out_baseline: true
  reward_scaling:
    enabled: false
    source_min: 0.0
    source_max: 1.0
    target_min: 0.0
    target_max: 1.0
  reward_shaping:
    enabled: false
    max_response_length: 512
    overlong_buffer_length: 128
    overlong_buffer_penalty: 1.0
    stop_properly_penalty_coef: null
  val_start_at: -1
  val_at_start: null
  val_at_end: null
  max_val_samples: 256
  val_num_generations_per_prompt: 1
loss_fn:
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
  ratio_clip_c: null
  token_level_loss: true
  sequence_level_importance_ratios: false
  force_on_policy_ratio: false
  disable_ppo_ratio: false
  use_cispo: false
  positive_example_nll_weight: 0.0
  reference_policy_kl_penalty: 0.01
  reference_policy_kl_type: k3
  kl_input_clamp_value: 20.0
  kl_output_clamp_value: 10.0
  use_on_policy_kl_approximation: false
  use_kl_in_reward: false
  use_importance_sampling_correction: false
  truncated_importance_sampling_type: null
  truncated_importance_sampling_ratio: null
  truncated_importance_sampling_ratio_min: null
policy:
  model_name: base
  hf_config_overrides: {}
  precision: null
  max_total_sequence_length: 512
  train_global_batch_size: 8
  train_micro_batch_size: null
  logprob_batch_size: null
  max_grad_norm: 1.0
  scheduler:
  - name: torch.optim.lr_scheduler.LinearLR
    kwargs:
      start_factor: 0.3333333333333333
      end_factor: 1.0
      total_iters: 5
    milestones: null
  optimizer:
    name: torch.optim.AdamW
    kwargs:
      lr: 0.05
      weight_decay: 0.01
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      amsgrad: false
  tokenizer:
    name: base
    chat_template: default
    chat_template_kwargs: null
  generation:
    max_new_tokens: 3
    temperature: 1.0
    top_p: 1.0
    top_k: null
    stop_token_ids: null
    stop_strings: null
    ignore_eos: false
    kv_cache_gb: null
    backend: vllm
    vllm_cfg:
      max_model_len: 512
  dynamic_batching:
    enabled: false
    train_mb_tokens: null
    logprob_mb_tokens: null
  sequence_packing:
    enabled: false
    train_mb_tokens: null
    logprob_mb_tokens: null
  dtensor_cfg:
    enabled: null
    activation_checkpointing: false
data:
  train:
    data_path: rows.jsonl
    env_name: mine
  validation: null
  default: null
  val_data_paths: null
  max_input_seq_length: 512
  shuffle: true
  use_multiple_dataloader: false
  num_prompts_per_dataloader: null
  custom_dataloader: null
  num_workers: null
  add_bos: null
  add_eos: null
  add_generation_prompt: null
  add_system_prompt: null
env:
  mine:
    reward:
    - function: rewards.py:hashed
      weight: 1.0
      name: null
    verifier_type: math
    math_verify_impl: hf_math_verify
    num_workers: 8
    timeout_seconds: null
logger:
  log_dir: history
  num_val_samples_to_print: 0
checkpointing:
  enabled: true
  checkpoint_dir: saved
  save_period: 10
  keep_top_k: 3
  metric_name: val:accuracy
  higher_is_better: true
  save_optimizer: true
  ft_save_period: null
  ft_keep_latest_k: null
  checkpoint_must_save_by: null
cluster:
  num_nodes: 1
  gpus_per_node: 1
checks: []
eval: null

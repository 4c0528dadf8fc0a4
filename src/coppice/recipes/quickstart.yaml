# A few minutes on a laptop: a small chat model learns to answer one-step word problems within 16 tokens.
grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 24
  val_period: 0
  max_val_samples: 200

loss_fn:
  reference_policy_kl_penalty: 0

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 128
  generation:
    max_new_tokens: 16
  optimizer:
    kwargs: {lr: 2.0e-5}
  scheduler: null

data:
  train: {dataset_name: word_problems}
  validation: {dataset_name: word_problems, split: validation}

checkpointing:
  checkpoint_dir: results/quickstart-seed-${grpo.seed}
  save_period: 100

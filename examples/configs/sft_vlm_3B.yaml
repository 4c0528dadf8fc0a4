# SFT on CLEVR's questions about rendered scenes. Every key that is left out has its default: docs/keys.md.
sft: {}

policy:
  model_name: Qwen/Qwen2.5-VL-3B-Instruct
  train_global_batch_size: 16
  max_total_sequence_length: 1024

data:
  train: {dataset_name: clevr-cogent, split: train}
  validation: {dataset_name: clevr-cogent, split: valA}

checkpointing:
  checkpoint_dir: results/sft_vlm

# DPO on your own preference pairs, for one epoch:
#   coppice run dpo policy.model_name=MODEL data.train.data_path=pairs.jsonl
dpo:
  max_num_epochs: 1
  max_num_steps: 1000000

policy:
  model_name: meta-llama/Llama-3.2-1B-Instruct
  train_global_batch_size: 128
  max_total_sequence_length: 1024

# Supervised fine-tuning on your own chats, for one epoch:
#   coppice run sft policy.model_name=MODEL data.train.data_path=chats.jsonl
sft:
  max_num_epochs: 1
  max_num_steps: 1000000

policy:
  model_name: meta-llama/Llama-3.2-1B
  train_global_batch_size: 32
  max_total_sequence_length: 1024

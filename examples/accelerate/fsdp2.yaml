# One machine, with weights, gradients and optimiser state sharded over its GPUs. It needs vLLM:
#   accelerate launch --config_file examples/accelerate/fsdp2.yaml --num_processes 8 grpo.py --sampler vllm
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2 # the scripts load and shard their networks themselves, so the other options are not read

# One machine, a replica of the model on each GPU:
#   accelerate launch --config_file examples/accelerate/ddp.yaml --num_processes 8 grpo.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8

#!/bin/bash
# Train Qwen3-1.7B-Base with DAPO on DAPO-Math-17k, and evaluate it on AIME 2024 and 2025, on eight 80 GB GPUs.
# THIS HAS NOT BEEN RUN AT THAT SIZE: it is tested only with a tiny model, on local files with these datasets' columns.
#
# The optimiser and the evaluation follow the DAPO paper (arXiv 2503.14476). Its 32B model takes 512 prompts a step,
# in 16 minibatches, with 20,480 new tokens. Further arguments override these flags, as in:
#
#     bash examples/slurm/qwen3_math.sh --dataset agentica-org/DeepScaleR-Preview-Dataset --run-dir runs/deepscaler

sbatch "$(dirname "$0")/train.sbatch" dapo \
    --model Qwen/Qwen3-1.7B-Base \
    --dataset open-r1/DAPO-Math-17k-Processed:en \
    --eval-dataset HuggingFaceH4/aime_2024:default:train math-ai/aime25 \
    --system-prompt 'Reason step by step, and put your final answer within \boxed{}.' \
    --steps 500 --prompts-per-step 128 --group-size 16 --num-minibatches 4 \
    --max-prompt-tokens 2048 --max-new-tokens 8192 \
    --learning-rate 1e-6 --warmup-steps 20 \
    --sampler vllm --gradient-checkpointing \
    --eval-every 10 --eval-samples 32 --eval-top-p 0.7 --no-eval-greedy \
    --save-every 10 --keep-checkpoints 3 \
    --run-dir runs/qwen3-math \
    "$@"

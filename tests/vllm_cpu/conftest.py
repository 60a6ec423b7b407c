"""Run the official vLLM wheel on a CPU with the kernels of plugin/. The fork server inherits these settings."""

import os
import sys
from pathlib import Path

import forks

PLUGIN_DIRECTORY = str(Path(__file__).with_name("plugin"))

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
sys.path.append(PLUGIN_DIRECTORY)  # child processes inherit sys.path
forks.LIBRARIES += ["vllm.v1.worker.cpu_worker", "vllm.entrypoints.llm"]

# One GPU, however many the machine has. `grpo train` does the same with no launcher.
#   accelerate launch --config_file launch/one-gpu.yaml train.py --config pear.yaml
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1

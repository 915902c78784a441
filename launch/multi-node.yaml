# ZeRO-3 over several machines, which share the disk that holds output_dir. On each, run:
#   accelerate launch --config_file launch/multi-node.yaml --main_process_ip 10.0.0.1 \
#       --machine_rank 0 train.py --config pear.yaml
# The address is the first machine's, and --machine_rank counts from 0.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16 # on all the machines together
main_process_port: 29500
rdzv_backend: static
same_network: true

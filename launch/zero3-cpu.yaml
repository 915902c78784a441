# Two ZeRO-3 ranks on a machine with no GPU, to try a sharded run:
#   accelerate launch --config_file launch/zero3-cpu.yaml train.py --config pear.yaml model=...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU # only starts the ranks; MULTI_CPU would start one, unless under mpirun
num_machines: 1
num_processes: 2
main_process_port: 0 # any free one

# A ZeRO-3 rank on every GPU of one machine. Add --num_processes N to use only the first N.
#   accelerate launch --config_file launch/zero3.yaml train.py --config pear.yaml
# With no GPU it starts one for each core: use zero3-cpu.yaml there.
# accelerate only starts the ranks. The sharding is the recipe's: train.zero_stage, train.offload.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: auto
main_process_port: 0 # any free one

# Copy to ./conf/cluster/, put in your site's facts, and run with cluster=gpu_site.
partition: gpu
account: my_project
constraint: a100 # where GPUs have types in `sinfo -o %G`, use resources.gpu_type instead
setup:
  - module load cuda
sbatch:
  mail-type: FAIL

import os

print(*(os.environ[name] for name in ("RANK", "WORLD_SIZE", "OMP_NUM_THREADS", "FROM_SETUP")))

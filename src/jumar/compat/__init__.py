"""Other systems' configs and checkpoints. Their key names appear nowhere else."""

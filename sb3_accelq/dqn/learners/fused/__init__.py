"""The CPU learner for standard MLPs and CNNs. It runs `sb3_accelq.kernels` on the memory of the torch parameters."""

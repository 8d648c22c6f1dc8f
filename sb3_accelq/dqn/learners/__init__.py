"""Three ways to run and train a policy's networks: fused CPU kernels, CUDA graphs and eager torch."""

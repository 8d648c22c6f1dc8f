"""From the env to the replay buffer: action selection, masks, env adapters and validation."""

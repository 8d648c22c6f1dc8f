"""The default replay buffer, and a common interface to all replay buffers."""

from sb3_accelq.replay.adapter import ReplayAdapter, create_replay_adapter
from sb3_accelq.replay.batch import Batch
from sb3_accelq.replay.buffer import CompactReplayBuffer

__all__ = ["Batch", "CompactReplayBuffer", "ReplayAdapter", "create_replay_adapter"]

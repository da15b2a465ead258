"""Tensor parallelism.

Rank 0, the leader, runs in the scheduler's process. Every other rank is a worker: a process that holds its
shard of the model and runs the steps that rank 0 sends it. Control messages and steps travel over one TCP
link for each worker (link.py), and tensors through torch.distributed (engine/process_group.py).
"""

"""Trains one structured SVM on data that no process holds whole.

torchrun --nproc-per-node 2 examples/sharded.py
"""

import torch
import torch.distributed as dist

import structlearn as sl

dist.init_process_group("gloo")

torch.manual_seed(dist.get_rank())  # each rank draws a shard of its own
ys = [torch.randint(4, (int(length),)) for length in torch.randint(3, 12, (200,))]
xs = [2 * torch.eye(4)[y] + torch.randn(len(y), 4) for y in ys]

model = sl.models.LinearChain(num_features=4, num_labels=4)
result = sl.solvers.OneSlack(C=0.1, process_group=dist.group.WORLD).fit(model, xs, ys)
if dist.get_rank() == 0:
    print(result)
dist.destroy_process_group()

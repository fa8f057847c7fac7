"""The device's own errors, in the first attempt: errors.py NAME."""

import os
import sys

import torch

import hpcseq


def out_of_memory():
    return torch.empty(1 << 50, dtype=torch.uint8, device=device)


def bad_index():
    return torch.ones(2, device=device)[torch.tensor([9], device=device)]


def bad_address():
    nowhere = torch._C._construct_storage_from_data_pointer(4096, device, 4096)
    return torch.empty(0, device=device).set_(nowhere).fill_(1)


def bad_ordinal():
    return torch.ones(1, device="cuda:99")


device = hpcseq.join()
if os.environ["HPCSEQ_ATTEMPT"] == "1":
    print(globals()[sys.argv[1]]().sum().item())

"""The built-in translation trainer. Each rank runs `python -m hpcseq.seq`; start at `train.py`.

A *piece* is SentencePiece's word for a subword token. A *pair* is a direction of translation, such
as en-de, and a *bitext* is the aligned sentences of one pair. Comments give shapes as (batch,
length, width).

The login node imports `corpus` to prepare the data, so this file must not import torch.
"""

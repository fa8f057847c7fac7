"""The convolutional model of Gehring et al. (2017), with layer norm instead of weight norm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpcseq.seq.models import PAD, Autoregressive
from hpcseq.seq.models.layers import Dropout, Embedding, attend

_POSITIONS = 1024  # later positions share the last one's embedding


class Conv(Autoregressive):
    """Gated convolutions with learned positions, and attention in every decoder layer.

    In each layer's attention, `queries` is the input projection and `answers` the output one.
    """

    def __init__(
        self,
        *,
        vocab_size: int,
        width: int,
        kernel: int,
        encoder_layers: int,
        decoder_layers: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.kernel, self.dropout = kernel, Dropout(dropout)
        self.embedding = Embedding(vocab_size, width)
        self.positions = nn.Parameter(torch.randn(_POSITIONS, width) / 2)
        self.encoder = nn.ModuleList(GatedConv(width, kernel) for _ in range(encoder_layers))
        self.decoder = nn.ModuleList(GatedConv(width, kernel) for _ in range(decoder_layers))
        self.queries = nn.ModuleList(nn.Linear(width, width) for _ in range(decoder_layers))
        self.answers = nn.ModuleList(nn.Linear(width, width) for _ in range(decoder_layers))
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def start(self, source: Tensor) -> list[Tensor]:
        """Encode the source, and return the decoder's first state.

        That is the source's mask (batch, 1, source), its keys and its values (batch, source,
        width), the next position (batch, 1), and each layer's latest inputs (batch, kernel - 1,
        width).
        """
        visible, position = source != PAD, source.new_zeros(len(source), 1)
        x = embedded = self._embed(source, position)
        before, after = (self.kernel - 1) // 2, self.kernel // 2
        for layer in self.encoder:
            window = F.pad(layer.norm(x) * visible[:, :, None], (0, 0, before, after))  # type: ignore[operator]
            x = x + self.dropout(layer(window))
        keys = self.encoder_norm(x)
        zeros = x.new_zeros(len(x), self.kernel - 1, x.size(2))
        return [visible[:, None], keys, keys + embedded, position, *[zeros] * len(self.decoder)]

    def decode(self, previous: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        visible, keys, values, position, *pasts = state
        x = embedded = self._embed(previous, position)
        state = [visible, keys, values, position + previous.size(1)]
        for layer, query, answer, past in zip(
            self.decoder, self.queries, self.answers, pasts, strict=True
        ):
            window = torch.cat([past, layer.norm(x)], dim=1)  # type: ignore[operator]
            state.append(window[:, previous.size(1) :])
            x = x + self.dropout(layer(window))
            x = x + self.dropout(answer(attend(query(x) + embedded, keys, values, visible)))
        return self.embedding.logits(self.decoder_norm(x)), state

    def _embed(self, pieces: Tensor, first_position: Tensor) -> Tensor:
        indices = first_position + torch.arange(pieces.size(1), device=pieces.device)
        positions = F.embedding(indices.clamp(max=_POSITIONS - 1), self.positions)
        embedded: Tensor = self.dropout(self.embedding(pieces) + positions)
        return embedded


class GatedConv(nn.Module):
    """A convolution with a gated linear unit, as one matrix product, which beats `Conv1d`."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.kernel, self.norm = kernel, nn.LayerNorm(width)
        self.linear = nn.Linear(kernel * width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        """(batch, length + kernel - 1, width) -> (batch, length, width)."""
        length = x.size(1) - self.kernel + 1
        windows = torch.cat([x[:, shift : shift + length] for shift in range(self.kernel)], dim=2)
        return F.glu(self.linear(windows))

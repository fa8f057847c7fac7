"""An LSTM encoder and decoder with attention, arranged as in Wu et al. (2016).

The first decoder layer's output is the attention's query, and the layers above take the context as
an input. Nothing feeds back from a higher layer, so each runs over a whole sentence in one call.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hpcseq.seq.models import PAD, Autoregressive
from hpcseq.seq.models.layers import Dropout, Embedding, attend


class Lstm(Autoregressive):
    """Residual BiLSTM layers as the encoder, and residual LSTM layers as the decoder."""

    def __init__(
        self,
        *,
        vocab_size: int,
        width: int,
        encoder_layers: int,
        decoder_layers: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.embedding, self.dropout = Embedding(vocab_size, width), Dropout(dropout)
        self.encoder = nn.ModuleList(BiLstm(width) for _ in range(encoder_layers))
        self.decoder = nn.ModuleList(
            LstmLayer(2 * width if layer else width, width) for layer in range(decoder_layers)
        )
        self.encoder_norm, self.query = nn.LayerNorm(width), nn.Linear(width, width)
        self.output = nn.Sequential(nn.Linear(2 * width, width), nn.Tanh(), nn.LayerNorm(width))

    def start(self, source: Tensor) -> list[Tensor]:
        """Encode the source, and return the decoder's first state.

        That is the source's mask (batch, 1, source) and its encoding (batch, source, width), then
        each decoder layer's hidden state and cell state (batch, width).
        """
        visible, x = source != PAD, self.embedding(source)
        for layer in self.encoder:
            x = x + layer(self.dropout(x), visible.sum(dim=1))
        zeros = x.new_zeros(len(x), x.size(2))
        return [visible[:, None], self.encoder_norm(x), *[zeros] * (2 * len(self.decoder))]

    def decode(self, previous: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        visible, encoded = state[:2]
        lstm_states = zip(state[2::2], state[3::2], strict=True)
        state = [visible, encoded]
        x = self.embedding(previous)  # (batch, length, width)
        context = None  # (batch, length, width), once the first layer has run
        for layer, (hidden, cell) in zip(self.decoder, lstm_states, strict=True):
            inputs = self.dropout(x if context is None else torch.cat([x, context], dim=2))
            output, (hidden, cell) = layer(inputs, (hidden[None], cell[None]))
            x, state = x + output, [*state, hidden[0], cell[0]]
            if context is None:
                context = attend(self.query(output) * 4, encoded, encoded, visible)
        assert context is not None
        return self.embedding.logits(self.output(self.dropout(torch.cat([x, context], 2)))), state


class LstmLayer(nn.LSTM):
    """One LSTM layer over (batch, length, width), which on a GPU always runs in fp32."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, batch_first=True)

    def forward(self, x: Any, state: Any = None) -> Any:
        # Autocast runs cuDNN's LSTM in fp16 whatever was asked for, and gradients would underflow.
        with torch.autocast("cuda", enabled=False):
            return super().forward(x.float() if x.is_cuda else x, state)


class BiLstm(nn.Module):
    """A bidirectional LSTM layer. torch's own must pack padded rows, which is slow on a CPU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.onward = LstmLayer(width, width // 2)
        self.backward = LstmLayer(width, width - width // 2)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Map (batch, length, width) to the same shape. `lengths` (batch,) leaves out padding."""
        rows = torch.arange(len(x), device=x.device)[:, None]
        # (batch, length): reverses each sentence, and leaves its padding at the end.
        mirrored = (lengths[:, None] - 1 - torch.arange(x.size(1), device=x.device)) % x.size(1)
        back = self.backward(x[rows, mirrored])[0][rows, mirrored]
        return torch.cat([self.onward(x)[0], back], dim=2)

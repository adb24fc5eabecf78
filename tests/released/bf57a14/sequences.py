"""Certify a recurrent network with one logit, on a Dataset. Only its last layer is random."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import pbprior


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10, 8)
        self.lstm = nn.LSTM(8, 16, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(tokens))
        return self.head(states[:, -1])


torch.manual_seed(0)
tokens = torch.randint(10, (3000, 6))
has_a_seven = (tokens == 7).any(1)

certificate = pbprior.certify(Reader(), TensorDataset(tokens, has_a_seven), parameters=["head.*"])
print(certificate)

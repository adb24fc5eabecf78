"""What `load` predicts is what was certified."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import pbprior
from pbprior import PBPriorError, SplitDataModule
from tests.api.conftest import QUICK

pytestmark = pytest.mark.filterwarnings("ignore")
INDEPENDENT = QUICK | {"data": {"independent": True}}
DAYS = np.random.default_rng(0).integers(0, 6, 200)


class Packs(nn.Module):
    def __init__(self, last=True):
        super().__init__()
        self.gru, self.head, self.last = nn.GRU(2, 3, batch_first=True), nn.Linear(3, 2), last

    def forward(self, steps, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(steps, lengths, True, enforce_sorted=False)
        states, final = self.gru(packed)
        states = nn.utils.rnn.pad_packed_sequence(states, batch_first=True)[0]
        return self.head(final[0] if self.last else states.sum(1) / lengths[:, None])


def test_a_network_that_takes_lengths_is_told_from_one_with_other_arguments(certify, tmp_path):
    inputs = torch.randn(60, 4, 2), torch.randint(1, 5, (60,))
    data = TensorDataset(*inputs, torch.arange(60) % 2)
    certify(Packs(last=False), data, parameters=["head.*"], run_dir=tmp_path)
    assert len(pbprior.load(tmp_path, Packs(last=False)).predict(TensorDataset(*inputs))) == 60
    with pytest.raises(PBPriorError, match="same code and arguments"):
        pbprior.load(tmp_path, Packs)


def test_durations_categories_and_spellings_survive_a_csv_file(certify, tmp_path):
    kids = pd.Categorical(np.array(["0", "0", "1", "1", "2", "3+"])[DAYS])
    frame = pd.DataFrame({"stay": pd.to_timedelta(DAYS, unit="D"), "kids": kids})
    certify(
        None,
        frame.assign(y=np.where(DAYS > 2, " >50K", "True")),
        label="y",
        run_dir=tmp_path,
        config=INDEPENDENT,
    )
    network = pbprior.load(tmp_path)
    assert network.classes == [" >50K", "True"]
    frame.iloc[5] = None
    frame.to_csv(tmp_path / "new.csv", index=False)
    from_file = network.probabilities(tmp_path / "new.csv")
    np.testing.assert_allclose(from_file, network.probabilities(frame), atol=1e-6)


def test_dummy_columns_are_predicted_as_they_went_in(certify, tmp_path):
    frame = pd.get_dummies(pd.DataFrame({"days": DAYS, "odd": (DAYS % 2).astype(str)}))
    certify(nn.Linear(3, 2), (frame, DAYS > 2), run_dir=tmp_path, config=INDEPENDENT)
    network = pbprior.load(tmp_path, nn.Linear(3, 2))
    expected = network.module(torch.tensor(frame.to_numpy("f4"))).softmax(1).detach()
    np.testing.assert_allclose(network.probabilities(frame), expected, atol=1e-6)


def test_one_gap_does_not_change_how_the_other_rows_are_read():
    frame = pd.DataFrame({"days": [*DAYS[1:], np.nan]})
    with pytest.raises(PBPriorError, match="label="):
        SplitDataModule.from_dataset((frame, DAYS > 2))

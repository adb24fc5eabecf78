"""Copies the weights at each coupling point of one SGD run."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from pbprior.base.errors import PBPriorError, note, require
from pbprior.base.generators import random_state, seeded
from pbprior.data.examples import Batch, conform
from pbprior.data.module import SplitDataModule
from pbprior.data.orders import Steps
from pbprior.data.readers.datasets import require_no_transfer_hooks
from pbprior.networks.checks import copies
from pbprior.networks.checks.probes import described, input_forms, probe, require_no_faults
from pbprior.networks.checks.weights import assign, drawn_anew, read_arrays
from pbprior.networks.preparation import copied, prepared


@dataclass(frozen=True)
class Snapshot:
    """w_k with its buffers, and the rest of the run's state, after `seen` examples of S."""

    weights: dict[str, Tensor]
    optimizer_state: dict[int, Any]
    random_state: Tensor
    seen: int


def copy_weights(network: nn.Module) -> dict[str, Tensor]:
    """A copy on the CPU, since `state_dict` shares memory with the live weights."""
    return {name: value.to("cpu", copy=True) for name, value in network.state_dict().items()}


def take_snapshot(trainer: Trainer, network: nn.Module, seen: int) -> Snapshot:
    state = copy.deepcopy(trainer.optimizers[0].state_dict()["state"])
    return Snapshot(
        weights=copy_weights(network),
        optimizer_state=tree_map_only(Tensor, Tensor.cpu, state),
        random_state=random_state(trainer.strategy.root_device),
        seen=seen,
    )


def require_unused(optimizer: Optimizer) -> None:
    require(
        not any(float(state.get("step", 1)) for state in optimizer.state.values()),
        "The optimizer has already taken steps, so it may have seen the bound set. Give a new one.",
    )


class SnapshotTaker(Callback):
    """Fills `snapshots[k]` just before the first batch that reaches past S_k.

    It checks that every batch until the last snapshot is the next run of S, in order.
    """

    def __init__(self, ks: Sequence[float], network: nn.Module | None) -> None:
        self.ks, self.network = [float(k) for k in ks], network
        self.snapshots: dict[float, Snapshot] = {}
        self.data: SplitDataModule | None = None
        self._waiting: dict[float, int] = {}  # The size of each S_k whose snapshot is to come.
        self._seen = 0

    def on_first_weights(self, module: LightningModule, data: SplitDataModule) -> None:
        """Called once, before anything is copied."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)
        if not isinstance(data, SplitDataModule):
            raise PBPriorError("Snapshots need the split. Pass datamodule=SplitDataModule(…).")
        require(
            trainer.world_size == data.feeding.ranks.size,
            "In your own Trainer, snapshots need one device. Set devices=1.",
        )
        require(
            trainer.global_step == 0 and trainer.ckpt_path is None and not self.snapshots,
            "This run has already trained or loaded a checkpoint, so its weights may have seen the "
            "bound set. Start from fresh weights, with a new Trainer and a new SnapshotCallback. "
            "Under SLURM, give the Trainer an empty default_root_dir.",
        )
        self.data = data
        self.on_first_weights(pl_module, data)
        assert self.network is not None
        self._waiting = {k: data.prior_size(k) for k in self.ks}
        self._reach = data.batch_size + 1
        self._latest = take_snapshot(trainer, self.network, self._seen)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._waiting:
            return
        batch = getattr(trainer.train_dataloader, "latest", batch)  # Before any hook changed it.
        require(
            isinstance(batch, Batch | Steps) and self._comes_next(batch.positions),
            f"After {self._seen} examples, a batch is not the next run of S, so w_k could depend "
            "on the bound set. Do not shuffle, limit or replace the first epoch's batches.",
        )
        end = self._seen + len(batch.positions)
        for k in [k for k, size in self._waiting.items() if size < end]:
            self.snapshots[k] = self._latest
            del self._waiting[k]
        self._seen = end

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Copied now, because a module's transfer hooks see the next batch before we do.
        if any(size < self._seen + self._reach for size in self._waiting.values()):
            assert self.network is not None
            self._latest = take_snapshot(trainer, self.network, self._seen)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require(
            trainer.sanity_checking or not self._waiting,
            "Validation ran before the last snapshot, and could steer w_k through a scheduler. "
            "Validate only at the end of an epoch.",
        )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require(
            not self._waiting,
            f"Training ended after {self._seen} examples, before the snapshots at "
            f"k = {list(self._waiting)}. Let the first epoch finish.",
        )

    def _comes_next(self, positions: Tensor) -> bool:
        return torch.equal(positions, torch.arange(self._seen, self._seen + len(positions)))


class SnapshotCallback(SnapshotTaker):
    """Takes the snapshots in your own Trainer. It draws the weights anew as training starts.

    Args:
        ks: The fractions of S at which to take a snapshot.
        network: The submodule to copy. By default an SGDModule's network, or else the whole module.
        pretrained: Keeps the weights, and declares that none of these examples shaped them.
    """

    def __init__(
        self, ks: Sequence[float], network: nn.Module | None = None, *, pretrained: bool = False
    ) -> None:
        super().__init__(ks, network)
        self.pretrained = pretrained
        self.untrained: nn.Module | None = None
        self.module: LightningModule | None = None
        self.undrawn = ""  # Why the weights could not be drawn anew.
        self.witness: copies.Witness | None = None
        self.looks: dict[float, int] = {}  # How often a posterior was validated at each k.
        self._drawn: list[tuple[Tensor, Tensor]] = []  # Each parameter, and its new values.

    def on_train_batch_start(self, *args: Any) -> None:
        drawn, self._drawn = self._drawn, []
        require(
            all(torch.equal(parameter.cpu(), values) for parameter, values in drawn),
            "A hook such as on_train_start changed the weights after they were drawn anew. If none "
            "of these examples shaped them, give SnapshotCallback pretrained=True.",
        )
        super().on_train_batch_start(*args)

    def on_first_weights(self, module: LightningModule, data: SplitDataModule) -> None:
        """Priors are built on copies, so state outside `state_dict` cannot carry the bound set."""
        if self.network is None:
            self.network = module.get_submodule(getattr(module, "certified_submodule", ""))
        self.module, network = module, self.network
        require_no_transfer_hooks(module)
        require_no_transfer_hooks(data)
        for optimizer in module.trainer.optimizers:
            require_unused(optimizer)
        given = probe(data.permitted(self.ks))
        for spec in input_forms(data.input_spec, network):
            with seeded(0):
                try:
                    watched, inputs = prepared(network, spec), conform(given, spec)
                    self.witness = copies.Witness(watched).watching(inputs)
                except Exception:  # If no form runs, `certify` refuses the network.
                    continue
                # Refuse now, and not after training, a network that shares state with its copies.
                # A random network fails every comparison. `certify` names that fault too.
                if not any(self.witness.faults()):
                    require_no_faults(watched, copies.faults(watched, inputs))
            if not self.pretrained:
                self._draw_anew(module, network, read_arrays(watched, inputs))
            break
        self.untrained = copied(network).cpu()

    def _draw_anew(self, module: LightningModule, network: nn.Module, read: set[str]) -> None:
        """All or nothing, so that `certify` can still be told that the weights were pretrained."""
        # Another part of the module, such as a teacher, shapes the network too.
        prefix = next((name for name, part in module.named_modules() if part is network), None)
        try:
            whole = module if prefix and copied(module) is not None else network
        except Exception:  # It holds a file or a lock.
            whole = network
        read = {f"{prefix}.{name}" for name in read} if whole is not network else read
        values, faults = drawn_anew(whole, read, torch.initial_seed())
        self.undrawn = described(whole, faults)
        if not faults:
            parameters = assign(whole, values).named_parameters()
            self._drawn = [
                (p, p.detach().to("cpu", copy=True)) for n, p in parameters if n in values
            ]
            note("SnapshotCallback drew the weights anew. To keep them, give it pretrained=True.")

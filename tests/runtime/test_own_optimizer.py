"""The user's own dense optimizer, and what a step reports, against a plain PyTorch loop."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from nestc import OptimizerError, StateError, StepError
from tests.support.ranks import build, hostile, on_ranks

PROGRAM = """
pipeline own
input user : id
input x : floats(2)
input label : float
table users (rows = 9, dim = 4)
graph {
  hidden = tanh(linear(concat(users[user], x), 3))
  logit = linear(hidden, 1)
}
loss click = bce(logit, label)
loss mse(hidden, 0, weight = 0.1)
loss small = mse(logit, 0, weight = 0.5)
train { sparse = sgd(lr = 0.1), clip_norm = 0.5, lr_schedule = warmup(4) }
schedule { micro_batches = 2 }
"""


@functools.cache
def package(**settings):
    return build(PROGRAM, **settings)


def make(named):
    groups = [
        {"params": [x for name, x in named if name.endswith("weight")], "weight_decay": 0.3},
        {"params": [x for name, x in named if name.endswith("bias")], "lr": 0.2},
    ]
    optimizer = torch.optim.NAdam(groups, lr=0.05)
    return optimizer, lr_scheduler.MultiStepLR(optimizer, [2, 5], gamma=0.5)


class Counting(torch.optim.Optimizer):
    """Keeps plain Python values, as optimizers from outside torch do."""

    def __init__(self, named):
        super().__init__([x for _, x in named], {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        self.state["all"] = self.state.get("all", 0) + 1
        for x in self.param_groups[0]["params"]:
            kept = self.state[x]
            kept["step"] = kept.get("step", 0) + 1
            kept.setdefault("norms", []).append(float(x.grad.norm()))
            scale = kept["step"] + self.state["all"] + sum(kept["norms"])
            x.sub_(x.grad, alpha=self.param_groups[0]["lr"] / scale)


def batches(first, stop, rank=0, ranks=1):
    for step in range(first, stop):
        random = torch.Generator().manual_seed(step)
        user, x = torch.randint(9, (12,), generator=random), torch.randn(12, 2, generator=random)
        whole = {"user": user, "x": x, "label": (x[:, 0] > 0).float()}
        yield {name: column.chunk(ranks)[rank] for name, column in whole.items()}


def plain_loop(weights, steps, make):
    """The final weights, the optimizer's state, and each step's losses, norm and factor."""
    model = nn.ModuleDict(
        {"users": nn.Embedding(9, 4), "hidden": nn.Linear(6, 3), "logit": nn.Linear(3, 1)}
    )
    model.load_state_dict(weights)
    named, reports = list(model.named_parameters())[1:], []
    dense, *schedulers = made if isinstance(made := make(named), tuple) else [made]
    optimizers = dense, torch.optim.SGD(model.users.parameters(), lr=0.1)
    for step, batch in enumerate(batches(0, steps), 1):
        hidden = model.hidden(torch.cat([model.users(batch["user"]), batch["x"]], 1)).tanh()
        logit = model.logit(hidden)[:, 0]
        click = functional.binary_cross_entropy_with_logits(logit, batch["label"])
        small = 0.5 * logit.square().mean()
        model.zero_grad()
        (click + 0.1 * hidden.square().mean() + small).backward()
        norm, factor = nn.utils.clip_grad_norm_(model.parameters(), 0.5), min(1.0, step / 4)
        reports.append(({"click": click.detach(), "small": small.detach()}, norm, factor))
        for optimizer in optimizers:
            rates = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] *= factor
            optimizer.step()
            for group, lr in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = lr
        for scheduler in schedulers:
            scheduler.step()
    kept = ((f"{name}.{key}", x) for name, own in named for key, x in dense.state[own].items())
    state = {name: torch.as_tensor(x) for name, x in kept if not isinstance(x, list)}
    return dict(model.state_dict()), state, reports


@pytest.mark.slow
@pytest.mark.parametrize(("make", "device"), [(make, hostile(1)), (Counting, lambda: "cpu")])
def test_it_trains_and_resumes_on_other_ranks_as_a_plain_loop(tmp_path, make, device):
    def train(trainer, first, stop):
        steps = trainer.train(batches(first, stop, trainer.rank, trainer.world_size))
        return [(step.losses, step.grad_norm, step.lr_factor) for step in steps]

    def begin(trainer):
        found = trainer.state_dict(), train(trainer, 0, 3)
        trainer.save(tmp_path)
        return found

    def resume(trainer):
        trainer.load(tmp_path)
        reports = train(trainer, 3, 7)
        return trainer.state_dict(), trainer.optimizer_state(), early + reports

    first, early = on_ranks(package(), 2, begin, device=device, dense_optimizer=make)[0]
    for found in on_ranks(package(), 3, resume, seed=4, device=device, dense_optimizer=make):
        torch.testing.assert_close(found, plain_loop(first, 7, make), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", [lambda: "cpu", hostile(2)])
@pytest.mark.parametrize("fault", ["loss", "update"])
def test_the_loop_sees_each_step_and_a_failed_one_changes_nothing(device, fault):
    made = []

    def remember(named):
        made.extend(make(named))
        return made

    def everything():
        tensors = trainer.state_dict(), trainer.optimizer_state()
        return tensors, copy.deepcopy([made[0].state_dict()["param_groups"], made[1].state_dict()])

    with package().Trainer(device=device(), dense_optimizer=remember) as trainer:
        assert [made[1].last_epoch for _ in trainer.train(batches(0, 4))] == [1, 2, 3, 4]
        (batch,) = batches(4, 5)
        if fault == "loss":
            trainer.load_state_dict({"logit.bias": torch.tensor([1e30])}, strict=False)
        else:
            made[0].param_groups[0]["lr"] = 3e38
            trainer.load_state_dict({"hidden.weight": torch.full((3, 6), 3e38)}, strict=False)
            batch["x"].zero_()
        before = everything()
        with pytest.raises(StepError, match=f"step 4: the {fault}"):
            list(trainer.train([batch]))
        after = everything()
    torch.testing.assert_close(after[0], before[0], atol=0, rtol=0)
    assert after[1] == before[1]


def test_a_program_that_neither_clips_nor_schedules_reports_that():
    with package(clip_norm="none", lr_schedule="none").Trainer(device="cpu") as trainer:
        (step,) = trainer.train(batches(0, 1))
    assert (step.grad_norm, step.lr_factor, list(step.losses)) == (None, 1, ["click", "small"])


def sgd(named):
    return torch.optim.SGD([x for _, x in named], lr=0.1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda named: sgd(named[:2]), r"leaves out `logit\.weight`, `logit\.bias`; .*`lr=0`"),
        (lambda named: sgd(nn.Linear(1, 1).named_parameters()), "2 parameters that are not"),
        (lambda named: None, "must give a torch optimizer.* gave None"),
        (lambda named: (sgd(named), 3), "gave SGD and int"),
        (lambda named: (sgd(named), lr_scheduler.StepLR(sgd(named), 1)), "another optimizer"),
        (lambda named: (x := sgd(named), lr_scheduler.ReduceLROnPlateau(x)), "in your loop"),
        ("adam", "must be a function, not str"),
    ],
)
def test_a_wrong_optimizer_is_refused(make, cause):
    with pytest.raises(OptimizerError, match=cause):
        package().Trainer(device="cpu", dense_optimizer=make)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (None, "`dense_optimizer` of NAdam with MultiStepLR in the checkpoint, but adam"),
        (lambda named: make(named)[0], "but a `dense_optimizer` of NAdam in"),
        (
            lambda named: make([(name.replace("logit.bias", "weight"), x) for name, x in named]),
            r"`logit\.bias` is in parameter group 1 in the checkpoint, but in group 0",
        ),
    ],
)
def test_a_checkpoint_of_another_optimizer_gives_only_its_weights(tmp_path, other, cause):
    with package().Trainer(seed=1, device="cpu", dense_optimizer=make) as trainer:
        trainer.save(tmp_path)
        saved = trainer.state_dict()
    with package().Trainer(device="cpu", dense_optimizer=other) as trainer:
        before = trainer.state_dict()
        with pytest.raises(StateError, match=f"{cause}.*weights_only=True"):
            trainer.load(tmp_path)
        torch.testing.assert_close(trainer.state_dict(), before)
        trainer.load(tmp_path, weights_only=True)
        torch.testing.assert_close(trainer.state_dict(), saved)

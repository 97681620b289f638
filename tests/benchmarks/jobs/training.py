"""Programs that train. A request is a batch, and its result the loss, which shows every earlier update."""

import copy
from itertools import pairwise

from tests.benchmarks.jobs.job import job


def trains(requests):
    """A graph by hand would need other optimisers or other loops. The `training` benchmark races those."""
    return job(requests, by_hand=False)


def mlp(env, *sizes):
    import torch

    torch.set_grad_enabled(True)
    layers = [each for pair in pairwise(sizes) for each in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1]).to(env.place)


def labelled(env):
    return lambda: (env.randn(64, 32), env.randint(10, 64))


def capturable(env):
    return {"fused": True} if env.is_emulated else {"capturable": True}


@trains(200)
def whole_step(env):
    import torch

    model = mlp(env, 32, 256, 256, 10)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, **capturable(env))

    @env.graphed
    def step(x, y):
        optimizer.zero_grad(set_to_none=True)
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step, labelled(env)


@trains(200)
def scheduled_step(env):
    """The default optimiser, a schedule, mixed precision, and a loss that is read back."""
    import torch

    model = mlp(env, 32, 256, 256, 10)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(env.place)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)

    @env.graphed
    def step(x, y):
        with torch.autocast(env.place, torch.float16):
            loss = torch.nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
        return loss.item()

    return step, labelled(env)


@trains(200)
def model_with_validation(env):
    import torch

    model = mlp(env, 32, 128, 10)
    model.insert(1, torch.nn.BatchNorm1d(128, device=env.place)).insert(3, torch.nn.Dropout(0.1))
    optimizer, fast = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), env.graphed(model)

    def step(x, y):
        loss = torch.nn.functional.cross_entropy(fast.train()(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            return loss.detach(), fast.eval()(x)

    return step, labelled(env)


@trains(200)
def functional_step(env):
    import torch

    model = mlp(env, 32, 128, 128, 10).requires_grad_(False)
    weights = dict(model.named_parameters())
    loss_of = lambda w, x, y: torch.nn.functional.cross_entropy(torch.func.functional_call(model, w, (x,)), y)

    @env.graphed
    def step(x, y):
        gradients, loss = torch.func.grad_and_value(loss_of)(weights, x, y)
        for name, weight in weights.items():
            weight.sub_(gradients[name], alpha=0.05)
        return loss

    return step, labelled(env)


@trains(100)
def sac_update(env):
    import torch

    actor, critic = mlp(env, 8, 128, 128, 4), mlp(env, 10, 128, 128, 1)
    target = copy.deepcopy(critic)
    optimizers = [torch.optim.Adam(each.parameters(), 3e-4, **capturable(env)) for each in (critic, actor)]

    def act(state):
        mean, log_spread = actor(state).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_spread.clamp(-5, 2).exp())
        action = (drawn := normal.rsample()).tanh()
        return action, (normal.log_prob(drawn) - (1 - action**2 + 1e-6).log()).sum(1, keepdim=True)

    @env.graphed
    def update(state, action, reward, after):
        with torch.no_grad():
            chosen, log_p = act(after)
            goal = reward + 0.99 * (target(torch.cat([after, chosen], 1)) - 0.2 * log_p)
        loss = torch.nn.functional.mse_loss(critic(torch.cat([state, action], 1)), goal)
        optimizers[0].zero_grad()
        loss.backward()
        optimizers[0].step()
        chosen, log_p = act(state)
        optimizers[1].zero_grad()
        (0.2 * log_p - critic(torch.cat([state, chosen], 1))).mean().backward()
        optimizers[1].step()
        for new, old in zip(critic.parameters(), target.parameters(), strict=True):
            old.data.copy_(0.005 * new.data + 0.995 * old.data)
        return loss.detach()

    return update, lambda: tuple(env.randn(64, width) for width in (8, 2, 1, 8))

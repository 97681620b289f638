"""The inference of seven of PyTorch's examples (github.com/pytorch/examples, commit 77f55b9), written anew.

They were chosen before any was tried. Of the top-level folders that define an `nn.Module`, other than `distributed`, `fx`
and `legacy`, they are the first by the SHA-256 of their names. The line goes around the model, or else the method that
is called most. Models have the examples' sizes, and run on the device. Batches are cut to at most 64.
"""

import numpy as np
import torch
from torch import nn

from tests.benchmarks.jobs.job import job


@job(100)
def super_resolution(env):
    """`super_resolution`: an image's luminance, enlarged three times."""
    layers = [nn.Conv2d(1, 64, 5, padding=2), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()]
    layers += [nn.Conv2d(64, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 9, 3, padding=1), nn.PixelShuffle(3)]
    model, side = env.graphed(nn.Sequential(*layers).to(env.place)), env.size(256, 16)
    return lambda image: model(image).cpu(), lambda: (env.randn(1, 1, side, side),)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lower, self.upper, self.head = nn.LSTMCell(1, 51), nn.LSTMCell(51, 51), nn.Linear(51, 1)

    def forward(self, known, future):
        lower, upper, outputs = None, None, []
        for value in [*known.split(1, 1), *[None] * future]:
            lower = self.lower(outputs[-1] if value is None else value, lower)
            upper = self.upper(lower[0], upper)
            outputs.append(self.head(upper[0]))
        return torch.cat(outputs, 1)


@job(12)
def time_sequence_prediction(env):
    """`time_sequence_prediction`: two LSTM cells read three sine waves, and continue them."""
    model, steps = env.graphed(Forecaster().to(env.place, torch.float64)), env.size(1000, 5)
    waves = lambda: np.sin((np.arange(steps - 1) + env.rng.integers(-80, 80, (3, 1))) / 20)
    return lambda known: model(known, future=steps).cpu(), lambda: (env.tensor(waves()),)


def evaluating(env, model):
    def serve(images, labels):
        scores = model(images)
        return nn.functional.nll_loss(scores, labels, reduction="sum").item(), (
            scores.argmax(1) == labels
        ).sum().item()

    return serve, lambda: (env.randn(env.size(64, 4), 1, 28, 28), env.randint(10, env.size(64, 4)))


class RowReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(28, 64, batch_first=True)
        layers = (
            nn.BatchNorm1d(64),
            nn.Dropout(0.25),
            nn.Linear(64, 32),
            nn.ReLU(),
            nn.Dropout(),
            nn.Linear(32, 10),
        )
        self.head = nn.Sequential(*layers, nn.LogSoftmax(1))

    def forward(self, images):
        return self.head(self.lstm(images.reshape(-1, 28, 28))[0][:, -1])


@job(400)
def mnist_rnn(env):
    """`mnist_rnn`: its test loop."""
    return evaluating(env, env.graphed(RowReader().to(env.place).eval()))


class Siamese(nn.Module):
    def __init__(self, trunk):
        super().__init__()
        trunk.conv1, trunk.fc = nn.Conv2d(1, 64, 7, 2, 3, bias=False), nn.Identity()
        self.trunk, self.head = (
            trunk,
            nn.Sequential(nn.Linear(1024, 256), nn.ReLU(True), nn.Linear(256, 1), nn.Sigmoid()),
        )

    def forward(self, left, right):
        return self.head(torch.cat([self.trunk(left), self.trunk(right)], 1))


@job(60, "torchvision")
def siamese_network(env):
    """`siamese_network`: ResNet-18 on pairs of digits."""
    from torchvision.models import resnet18

    model = env.graphed(Siamese(resnet18()).to(env.place).eval())
    return lambda *pair: model(*pair).cpu(), lambda: [env.randn(env.size(64, 2), 1, 28, 28) for _ in range(2)]


@job(400)
def mnist(env):
    """`mnist`: its test loop."""
    layers = [
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
    ]
    layers += [
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(128, 10),
        nn.LogSoftmax(1),
    ]
    return evaluating(env, env.graphed(nn.Sequential(*layers).to(env.place).eval()))


@job(12)
def language_translation(env):
    """`language_translation`: greedy decoding with `nn.Transformer`, which reads the whole prefix for each word."""
    width, layers, words = env.size((512, 5, 10000), (32, 1, 100))
    with torch.device(env.place):
        source, target, head = nn.Embedding(words, width), nn.Embedding(words, width), nn.Linear(width, words)
        model, positions = nn.Transformer(width, 8, layers, layers, width).eval(), torch.randn(64, 1, width)
    decode = env.graphed(
        lambda ids, memory, mask: model.decoder(target(ids) + positions[: len(ids)], memory, mask)
    )

    def serve(ids):
        memory, output = model.encoder(source(ids) + positions[: len(ids)]), ids.new_ones(1, 1)
        for length in range(1, len(ids) + 5):
            mask = model.generate_square_subsequent_mask(length, env.place).bool()
            word = head(decode(output, memory, mask)[-1]).argmax().item()
            output = torch.cat([output, ids.new_full((1, 1), word)])
            if word == 2:
                break
        return output

    return serve, lambda: (env.randint(words, env.between(*env.size((8, 14), (2, 4))), 1),)


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.actor, self.critic = nn.Linear(4, 128), nn.Linear(128, 2), nn.Linear(128, 1)

    def forward(self, state):
        hidden = self.trunk(state).relu()
        return self.actor(hidden).softmax(-1), self.critic(hidden)


@job(800)
def reinforcement_learning(env):
    """`reinforcement_learning`: the choice of an action in `actor_critic.py`."""
    model = env.graphed(ActorCritic().to(env.place))

    def serve(state):
        probabilities, value = model(env.tensor(state).float())
        choice = torch.distributions.Categorical(probabilities)
        action = choice.sample()
        return action.item(), choice.log_prob(action), value

    return serve, lambda: (env.rng.standard_normal(4),)

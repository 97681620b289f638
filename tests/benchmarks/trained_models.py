"""What the `training` benchmark trains. The weights are random, and the data too.

The last four were chosen before any was tried.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

BF16 = torch.bfloat16


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs)
    )


class Task(nn.Module):
    """Its `forward` gives the loss for what `batch(scale)` gives. `scale` multiplies the batch's size."""

    # Whether `torch.cuda.graph` can be kept from changing the model's path, and can capture the plain one.
    can_hide_capture = True

    def trained_apart(self):
        """The modules that have an optimiser each."""
        return [self]

    def step_with(self, optimizers, forward):
        def step(*batch):
            optimizers[0].zero_grad()
            loss = forward(*batch)
            loss.backward()
            optimizers[0].step()
            return loss.detach()

        return step


class SoftActorCritic(Task):
    def __init__(self):
        super().__init__()
        self.actor = mlp(17, 12)
        self.critics, self.targets = (nn.ModuleList([mlp(23, 1), mlp(23, 1)]) for _ in range(2))

    def batch(self, scale):
        return [torch.randn(256 * scale, width) for width in (17, 6, 1, 17)]

    def trained_apart(self):
        return [self.critics, self.actor]

    def act(self, state):
        mean, spread = self.actor(state).chunk(2, 1)
        noise = torch.randn_like(mean)
        action = torch.tanh(mean + spread.clamp(-5, 2).exp() * noise)
        return action, (-0.5 * noise * noise - spread - torch.log(1 - action * action + 1e-6)).sum(
            1, keepdim=True
        )

    def forward(self, state, action=None, reward=None, after=None):
        """The critics' loss, or given only a state, the actor's."""
        if action is None:
            action, log_p = self.act(state)
            return (
                0.2 * log_p - torch.min(*[each(torch.cat([state, action], 1)) for each in self.critics])
            ).mean()
        with torch.no_grad():
            chosen, log_p = self.act(after)
            value = torch.min(*[each(torch.cat([after, chosen], 1)) for each in self.targets])
            goal = reward + 0.99 * (value - 0.2 * log_p)
        return sum(F.mse_loss(each(torch.cat([state, action], 1)), goal) for each in self.critics)

    def step_with(self, optimizers, forward):
        for_critics, for_actor = (Task.step_with(self, [each], forward) for each in optimizers)

        def step(*batch):
            for_critics(*batch)
            loss = for_actor(batch[0])
            with torch.no_grad():
                for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                    old.lerp_(new, 0.005)
            return loss

        return step


class Gpt(Task):
    can_hide_capture = False

    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.GPT2Config(vocab_size=1024, n_embd=384, n_layer=6, n_head=6, use_cache=False)
        self.model = transformers.GPT2LMHeadModel(config).to(BF16)

    def batch(self, scale):
        return [torch.randint(1000, (8 * scale, 64))]

    def forward(self, ids):
        return self.model(ids, labels=ids).loss


class Bert(Gpt):
    can_hide_capture = True

    def __init__(self):
        import transformers

        Task.__init__(self)
        self.model = transformers.BertForSequenceClassification(transformers.BertConfig()).to(BF16)

    def forward(self, ids):
        return self.model(ids, labels=ids[:, 0] % 2).loss


class ResNet(Task):
    name, shape = "resnet18", (64, 32)

    def __init__(self):
        import timm

        super().__init__()
        self.model = timm.create_model(self.name, num_classes=10).to(BF16, memory_format=torch.channels_last)

    def batch(self, scale):
        count, side = self.shape
        images = torch.randn(count * scale, 3, side, side, dtype=BF16).contiguous(
            memory_format=torch.channels_last
        )
        return images, torch.randint(10, (count * scale,))

    def forward(self, images, labels):
        return F.cross_entropy(self.model(images), labels)


class Recommender(Task):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(2000, 32) for _ in range(26))
        self.bottom, self.top = mlp(13, 32), mlp(27 * 32, 1)

    def batch(self, scale):
        return (
            torch.randint(2000, (26, 512 * scale)),
            torch.randn(512 * scale, 13),
            torch.rand(512 * scale, 1),
        )

    def forward(self, ids, dense, clicks):
        features = [self.bottom(dense), *[table(each) for table, each in zip(self.tables, ids, strict=True)]]
        return F.binary_cross_entropy_with_logits(self.top(torch.cat(features, 1)), clicks)


class Gru(Task):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(64, 256), mlp(256, 64)

    def batch(self, scale):
        return [torch.randn(33, 32 * scale, 64)]

    def forward(self, series):
        hidden, total = series.new_zeros(series.shape[1], 256), 0
        for now, later in pairwise(series):
            hidden = self.cell(now, hidden)
            total = total + F.mse_loss(self.head(hidden), later)
        return total


class Vit(ResNet):
    name, shape = "vit_tiny_patch16_224", (8, 224)


class T5(Gpt):
    can_hide_capture = True

    def __init__(self):
        import transformers

        Task.__init__(self)
        self.model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(decoder_start_token_id=0)
        ).to(BF16)

    def forward(self, ids):
        return self.model(ids, labels=ids[:, :16].contiguous(), use_cache=False).loss


class Vae(Task):
    """The shapes of PyTorch's example for MNIST."""

    def __init__(self):
        super().__init__()
        self.encoder, self.mean, self.log_variance = (
            nn.Linear(784, 400),
            nn.Linear(400, 20),
            nn.Linear(400, 20),
        )
        self.decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784), nn.Sigmoid())

    def batch(self, scale):
        return [torch.rand(128 * scale, 784)]

    def forward(self, pixels):
        hidden = self.encoder(pixels).relu()
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        decoded = self.decoder(mean + torch.randn_like(mean) * (0.5 * log_variance).exp())
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()
        return F.binary_cross_entropy(decoded, pixels, reduction="sum") + divergence


class Unet(Task):
    def __init__(self):
        import diffusers

        super().__init__()
        self.model = diffusers.UNet2DModel(32, block_out_channels=(32, 64, 64, 128)).to(BF16)

    def batch(self, scale):
        return torch.randn(8 * scale, 3, 32, 32, dtype=BF16), torch.randint(1000, (8 * scale,))

    def forward(self, images, times):
        noise = torch.randn_like(images)
        return F.mse_loss(self.model(images + noise, times).sample, noise)

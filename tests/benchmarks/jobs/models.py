"""Policies, diffusion, vision, graph networks and audio."""

import math

import numpy as np
import torch
from torch import nn

from tests.benchmarks.jobs.job import job


def mlp(env, *sizes):
    layers = [
        each for index in range(len(sizes) - 1) for each in (nn.Linear(*sizes[index : index + 2]), nn.Tanh())
    ]
    return nn.Sequential(*layers[:-1]).to(env.place)


@job(800)
def ppo_rollout(env):
    """A categorical policy for 16 environments, whose actions go to the host."""
    actor, critic = mlp(env, 8, 64, 64, 4), mlp(env, 8, 64, 64, 1)

    @env.graphed
    def act(observation):
        choice = torch.distributions.Categorical(logits=actor(observation))
        action = choice.sample()
        return action, choice.log_prob(action), choice.entropy(), critic(observation)

    def serve(observation):
        action, *for_learning = act(observation)
        return action.cpu().numpy(), for_learning

    return serve, lambda: (env.randn(16, 8),)


@job(800)
def sac_rollout(env):
    """A squashed Gaussian policy."""
    actor = mlp(env, 17, 256, 256, 12)

    @env.graphed
    def act(observation):
        mean, log_std = actor(observation).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        drawn = normal.rsample()
        action = drawn.tanh()
        return action, (normal.log_prob(drawn) - (1 - action**2 + 1e-6).log()).sum(-1)

    return lambda observation: [each.cpu() for each in act(observation)], lambda: (env.randn(1, 17),)


@job(24)
def gae(env):
    """Generalised advantage estimation over a rollout."""
    steps = env.size(128, 8)

    @env.graphed
    def advantages(rewards, values, dones):
        result, running = torch.zeros_like(rewards), 0
        for t in reversed(range(steps)):
            discount = 0.99 * (1 - dones[t])
            running = rewards[t] + discount * values[t + 1] - values[t] + 0.95 * discount * running
            result[t] = running
        return result

    return advantages, lambda: (
        env.randn(steps, 16),
        env.randn(steps + 1, 16),
        (env.randn(steps, 16) > 2).float(),
    )


class Denoiser(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
        self.time = nn.Linear(64, width)
        block = lambda: nn.Sequential(
            nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)
        )
        self.blocks = nn.ModuleList(block() for _ in range(6))

    def forward(self, x, t):
        angles = t[:, None] * torch.exp(-math.log(1e4) * torch.arange(32, device=x.device) / 32)
        hidden = self.first(x) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden)


@job(16)
def ddpm_loop(env):
    """The whole sampling loop is graphed, and its schedule is on the host."""
    model, steps, side = Denoiser(env.size(64, 8)).to(env.place).eval(), env.size(20, 3), env.size(32, 8)
    betas = torch.linspace(1e-4, 0.02, steps)
    remaining = (1 - betas).cumprod(0)

    @env.graphed
    def sample(x):
        for t in reversed(range(steps)):
            noise = model(x, torch.tensor([t], device=x.device))
            x = (x - betas[t] / (1 - remaining[t]).sqrt() * noise) / (1 - betas[t]).sqrt()
            if t:
                x = x + betas[t].sqrt() * torch.randn_like(x)
        return x

    return sample, lambda: (env.randn(4, 3, side, side),)


def unet(env, kind, **options):
    import diffusers

    widths = env.size((128, 256, 256), (32, 32, 32))
    shape = {"sample_size": env.size(32, 8), "block_out_channels": widths, "layers_per_block": env.size(2, 1)}
    return getattr(diffusers, kind)(**shape, **options).to(env.place).eval()


@job(4, "diffusers.pipelines.ddim.pipeline_ddim diffusers.models.unets.unet_2d")
def diffusers_pipeline(env):
    """diffusers' own DDIM pipeline, with a graphed UNet."""
    import diffusers

    down, up = ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D")
    model = unet(env, "UNet2DModel", down_block_types=down, up_block_types=up)
    pipeline = diffusers.DDIMPipeline(env.graphed(model), diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    return lambda: pipeline(num_inference_steps=env.size(10, 3), output_type="np").images, tuple


@job(4, "diffusers.schedulers.scheduling_dpmsolver_multistep diffusers.models.unets.unet_2d_condition")
def diffusers_guidance(env):
    """Classifier-free guidance with a conditional UNet and DPM-Solver, whose timesteps stay on the host."""
    import diffusers

    down, up = ("CrossAttnDownBlock2D",) * 2 + ("DownBlock2D",), ("UpBlock2D",) + ("CrossAttnUpBlock2D",) * 2
    model = unet(
        env, "UNet2DConditionModel", down_block_types=down, up_block_types=up, cross_attention_dim=768
    )
    model, scheduler, side = (
        env.graphed(model),
        diffusers.DPMSolverMultistepScheduler(),
        model.config.sample_size,
    )

    def serve(latents, prompt):
        scheduler.set_timesteps(env.size(8, 3))
        for t in scheduler.timesteps:
            free, guided = model(torch.cat([latents] * 2), t, encoder_hidden_states=prompt).sample.chunk(2)
            latents = scheduler.step(free + 7.5 * (guided - free), t, latents).prev_sample
        return latents

    return serve, lambda: (env.randn(1, 4, side, side), env.randn(2, 77, 768))


def calibrated(model, run):
    """Without statistics that fit the random weights, batch norms give one result for every image."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    run(model.train())
    return model.eval()


@job(24, "torchvision")
def detector(env):
    """Faster R-CNN, whose proposals and boxes have shapes that depend on the data."""
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn as build

    side = env.size(320, 64)
    model = build(weights_backbone=None, num_classes=5, min_size=side, box_score_thresh=0.2).to(env.place)
    model = env.graphed(calibrated(model, lambda model: model.backbone(env.randn(2, 3, side, side))))
    return model, lambda: ([env.randn(3, side, side).sigmoid()],)


@job(40, "torchvision")
def segmenter(env):
    """DeepLabV3 under autocast."""
    from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large as build

    side = env.size(320, 32)
    model = build(weights_backbone=None).to(env.place, memory_format=torch.channels_last)
    model = env.graphed(calibrated(model, lambda model: model(env.randn(4, 3, side, side))))

    def serve(image):
        with torch.autocast(env.place):
            return model(image)["out"].argmax(1).byte().cpu()

    return serve, lambda: (env.randn(1, 3, side, side),)


@job(100, "torch_geometric", tolerance=1e-4)
def node_classifier(env):
    """A GCN on a graph of Cora's size, with new features and edges. Its atomic sums have no fixed order."""
    from torch_geometric.nn import GCN

    model, nodes = env.graphed(GCN(64, 64, 3, 7).to(env.place).eval()), env.size(2708, 50)
    return model, lambda: (env.randn(nodes, 64), env.randint(nodes, 2, 4 * nodes))


@job(100, "torch_geometric", tolerance=1e-4)
def molecules(env):
    """A GIN on batches of small graphs, whose sizes change."""
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GIN, global_mean_pool

    model = GIN(16, 128, 5, 1).to(env.place).eval()
    predict = env.graphed(lambda x, edges, batch: global_mean_pool(model(x, edges), batch))
    molecule = lambda atoms: Data(env.randn(atoms, 16), env.randint(atoms, 2, 2 * atoms))
    serve = lambda batch: predict(batch.x, batch.edge_index, batch.batch).cpu()
    return serve, lambda: (Batch.from_data_list([molecule(env.between(10, 30)) for _ in range(8)]),)


@job(400, "transformers.audio_utils")
def log_mel(env):
    """Whisper's front end, on a second of a stream."""
    from transformers.audio_utils import mel_filter_bank

    filters = env.tensor(mel_filter_bank(201, 80, 0, 8000, 16000, "slaney", "slaney").T.astype(np.float32))

    @env.graphed
    def features(audio):
        window = torch.hann_window(400, device=audio.device)
        power = torch.stft(audio, 400, 160, window=window, return_complex=True).abs() ** 2
        level = (filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(level, level.max() - 8) + 4) / 4

    return features, lambda: (env.randn(16000),)


@job(400, "torchaudio")
def keyword_spotter(env):
    """torchaudio's resampling and MFCCs, then a small convolutional network."""
    from torchaudio.transforms import MFCC, Resample

    block = lambda width: (nn.Conv1d(width, 64, 5, 2), nn.BatchNorm1d(64), nn.ReLU())
    front = Resample(48000, 16000), MFCC(melkwargs={"n_mels": 64})
    model = nn.Sequential(
        *front, *block(40), *block(64), *block(64), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 12)
    )
    model = env.graphed(model.to(env.place).eval())
    return lambda audio: model(audio).softmax(-1).cpu(), lambda: (env.randn(1, 48000),)

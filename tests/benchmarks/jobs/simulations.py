"""CuPy's programs. A request is a new state, and 50 steps from it."""

import numpy as np

from tests.benchmarks.jobs.job import job

SIDE, STEPS = 256, 50
simulation = job(16, "cupy", by_hand=False)


def marching(env, step):
    import cupy as cp

    def serve(u):
        for _ in range(STEPS):
            u = step(u)
        return u

    return serve, lambda: (cp.asarray(env.rng.random((SIDE, SIDE))),)


@simulation
def heat_stencil(env):
    @env.graphed
    def step(u):
        new = u.copy()
        new[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
        return new

    return marching(env, step)


@simulation
def spectral_fft(env):
    """The Allen-Cahn equation."""
    import cupy as cp

    waves = np.fft.fftfreq(SIDE) ** 2
    damping = cp.asarray(1 / (1 + 4 * np.add.outer(waves, waves)))
    return marching(
        env, env.graphed(lambda u: cp.fft.ifft2(damping * cp.fft.fft2(u + 0.05 * (u - u**3))).real)
    )


@simulation
def langevin_noise(env):
    import cupy as cp

    return marching(
        env, env.graphed(lambda x: x + 0.01 * (x - x**3) + 0.1 * cp.random.standard_normal(x.shape))
    )


@simulation
def time_argument(env):
    """Forced advection. The time is a Python float, which never repeats."""
    import cupy as cp

    step, clock = env.graphed(lambda u, t: u + 0.1 * (cp.roll(u, 1, 0) - u) + 0.01 * cp.sin(u + t)), 0.0

    def tick(u):
        nonlocal clock
        clock += 0.01
        return step(u, clock)

    return marching(env, tick)


@job(16, "cupy", tolerance=1e-9, by_hand=False)
def sparse_cg(env):
    """Conjugate gradients for Poisson's equation. cuSPARSE's sums have no fixed order."""
    import cupy as cp
    from cupyx.scipy import sparse

    size = SIDE * SIDE
    matrix = sum(
        (-sparse.eye(size, k=k, format="csr") for k in (-SIDE, -1, 1, SIDE)),
        4 * sparse.eye(size, format="csr"),
    )

    @env.graphed
    def iterate(x, residual, direction):
        image, norm = matrix @ direction, residual @ residual
        length = norm / (direction @ image)
        residual = residual - length * image
        return x + length * direction, residual, residual + (residual @ residual) / norm * direction

    def serve(b):
        state = cp.zeros_like(b), b, b.copy()
        for _ in range(STEPS):
            state = iterate(*state)
        return state[0]

    return serve, lambda: (cp.asarray(env.rng.random(size)),)

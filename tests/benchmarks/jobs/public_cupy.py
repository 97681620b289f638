"""All four numerical applications among CuPy's examples (github.com/cupy/cupy, `examples/`), written anew.

The line goes around the function that the example times. Arrays are cut to at most 100,000 rows, and the data
converge in tens of iterations.
"""

import numpy as np

from tests.benchmarks.jobs.job import job

ROWS = 100_000


def two_clouds(env):
    import cupy as cp

    return (
        cp.asarray(env.rng.standard_normal((ROWS, 2)) + np.repeat([[1], [-1]], ROWS // 2, 0), np.float32),
    )


@job(16, "cupy", by_hand=False)
def cg(env):
    """`cg/cg.py`: a dense solver, which tests its residual at each iteration."""
    import cupy as cp

    noise = env.rng.standard_normal((2000, 2000))
    matrix = cp.asarray(noise + noise.T + 135 * np.eye(2000))

    @env.graphed
    def solve(matrix, b):
        x, residual, direction = cp.zeros_like(b), b, b
        for _ in range(5000):
            image, norm = cp.dot(matrix, direction), cp.dot(residual, residual)
            length = norm / cp.dot(direction, image)
            x, residual = x + length * direction, residual - length * image
            if cp.linalg.norm(residual) < 0.1:
                break
            direction = residual + cp.dot(residual, residual) / norm * direction
        return x

    return solve, lambda: (matrix, cp.asarray(env.rng.standard_normal(2000)))


@job(40, "cupy", by_hand=False)
def black_scholes(env):
    """`finance/black_scholes.py`: prices of options, by array operations."""
    import cupy as cp

    def normal_cdf(x):
        """Abramowitz and Stegun, 26.2.17."""
        t, series = 1 / (1 + 0.2316419 * cp.abs(x)), 0
        for coefficient in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
            series = t * (coefficient + series)
        tail = cp.exp(-x * x / 2) * series / (2 * np.pi) ** 0.5
        return cp.where(x > 0, 1 - tail, tail)

    @env.graphed
    def prices(spot, strike, years, rate, volatility):
        spread, discounted = volatility * cp.sqrt(years), strike * cp.exp(-rate * years)
        upper = cp.log(spot / discounted) / spread + spread / 2
        call = spot * normal_cdf(upper) - discounted * normal_cdf(upper - spread)
        return call, call - spot + discounted

    ranges = (5, 30), (1, 100), (0.25, 10)
    return prices, lambda: (*(cp.asarray(env.rng.uniform(*each, ROWS)) for each in ranges), 0.02, 0.3)


@job(12, "cupy", by_hand=False)
def gmm(env):
    """`gmm/gmm.py`: two Gaussians, fitted from a random start until the likelihood settles."""
    import cupy as cp

    @env.graphed
    def fit(points):
        weights, means, variances = cp.array([0.5, 0.5]), cp.random.rand(2, 2), cp.random.rand(2, 2) + 0.5
        previous = -np.inf
        for _ in range(30):
            distances = (
                (means**2 / variances).sum(1)
                - 2 * points @ (means / variances).T
                + points**2 @ (1 / variances).T
            )
            joint = weights * cp.exp(-0.5 * (distances + cp.log(2 * np.pi * variances).sum(1)))
            density = joint.sum(1, keepdims=True)
            shares, likelihood = joint / density, cp.log(density).mean()
            counts = shares.sum(0)
            weights, means = counts / len(points), shares.T @ points / counts[:, None]
            variances = shares.T @ points**2 / counts[:, None] - means**2 + 1e-6
            if abs(likelihood - previous) < 1e-3:
                break
            previous = likelihood
        return weights, means, variances

    return fit, lambda: two_clouds(env)


@job(12, "cupy", by_hand=False)
def kmeans(env):
    """`kmeans/kmeans.py`: its first centres are drawn on the host, and masks select each cluster."""
    import cupy as cp

    @env.graphed
    def fit(points, clusters):
        centres, labels = (
            points[np.random.choice(len(points), clusters, replace=False)],
            cp.zeros(len(points), int),
        )
        for _ in range(10):
            nearest = cp.linalg.norm(points[:, None] - centres, axis=2).argmin(1)
            if cp.all(nearest == labels):
                break
            labels = nearest
            centres = cp.stack([points[labels == each].mean(0) for each in range(clusters)])
        return centres, labels

    return fit, lambda: (*two_clouds(env), 2)

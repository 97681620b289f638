import socket

import pytest

from tests.support import ROOT, run_python, run_script

SMALL = sorted(
    {path.stem for path in (ROOT / "examples").glob("*.py")} - {"__init__", "kernels", "tensor_parallel"}
)


@pytest.mark.parametrize("checking", ["0", "1"])
@pytest.mark.parametrize("name", SMALL)
def test_an_example_runs_and_the_checker_finds_nothing(name, checking, tmp_path):
    done = run_python("-m", f"examples.{name}", tmp_path / "output", env={"INFINIRT_CHECK": checking})
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout


def loopback_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_tensor_parallel_matches_one_process(device):
    ranks = 2 if device.type == "cpu" else 1
    launcher = "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", loopback_port()
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "INFINIRT_CHECK": str(ranks - 1)}
    done = run_python(
        *launcher,
        "--nproc-per-node",
        ranks,
        "-m",
        "examples.tensor_parallel",
        "--device",
        device.type,
        env=env,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("matches one process") == ranks


def test_an_nccl_kernel_is_captured(gpu):
    """With one rank NCCL queues nothing for a sum, so this scales too."""
    script = """
    import torch, torch.distributed as dist
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    gpu = rt.device("nvidia")
    stream, x = gpu.stream(), gpu.asarray([1.0, 2.0], "float32")
    def step():
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
            dist.all_reduce(torch.from_dlpack(x), dist._make_nccl_premul_sum(2.0))
    step()
    with stream.capture() as graph:
        step()
    graph.launch(stream)
    graph.launch(stream)
    print(x.numpy(), {node.kind for node in graph.nodes})
    graph.close()
    gpu.trim()
    dist.destroy_process_group()
    """
    assert run_script(script, env={"NCCL_SOCKET_IFNAME": "lo"}).endswith("[ 8. 16.] {'foreign'}")

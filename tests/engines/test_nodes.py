"""Two nodes, as two network namespaces joined by a cable."""

import os
import shutil
import subprocess
from contextlib import ExitStack

import launching
import pytest
from builders import json_lines
from launching import Running, train_arguments

pytestmark = pytest.mark.engines

NODES = [f"grpo{os.getpid()}-{node}" for node in (0, 1)]


def ip(command, check=True):
    return subprocess.run(["ip", *command.split()], check=check, capture_output=True)


@pytest.fixture
def start(tmp_path):
    """Starts a launcher in each node, in the given working folders."""
    if not shutil.which("ip") or ip(f"netns add {NODES[0]}", check=False).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with ExitStack() as stack:
        for node in NODES:
            stack.callback(ip, f"netns delete {node}", check=False)
        ip(f"netns add {NODES[1]}")
        ip(f"link add cable netns {NODES[0]} type veth peer name cable netns {NODES[1]}")
        for index, node in enumerate(NODES):
            ip(f"-n {node} address add 192.0.2.{index + 1}/24 dev cable")
            for link in ("cable", "lo"):
                ip(f"-n {node} link set {link} up")

        def launch(index, arguments, folder):
            where = ["--num_processes=2", f"--machine_rank={index}", "--main_process_ip=192.0.2.1"]
            command = launching.command(*where, *arguments, launch="multi-node.yaml")
            inside = ["ip", "netns", "exec", NODES[index], "env", "-C", folder, *command]
            return stack.enter_context(
                Running(inside, tmp_path / f"log{index}", OMP_NUM_THREADS="1")
            )

        yield lambda arguments, folders=(tmp_path, tmp_path): [
            launch(index, arguments, folder) for index, folder in enumerate(folders)
        ]


def test_two_nodes_train_each_with_its_engine(start, wide_models, tmp_path):
    for node in start(train_arguments(wide_models(), "run", "rollout.engine=vllm")):
        assert node.process.wait(600) == 0, node.log.read_text()
    metrics = json_lines(tmp_path, "run/metrics.jsonl")
    assert [line["kl"] > 1e-3 for line in metrics] == [False, True, True]
    assert all(line["sampler_gap"] < 2e-4 for line in metrics)
    assert len(list(tmp_path.glob("run/checkpoints/*/*.safetensors"))) == 2


@pytest.mark.parametrize("fault", ["killed", "unplugged"])
def test_a_lost_node_ends_the_other(start, model, tmp_path, fault):
    flag = tmp_path / "stalled"
    nodes = start(train_arguments(model, "run", f"rewards.builders:stall.flag={flag}"))
    for node in nodes:
        node.wait_for(flag.exists)
    if fault == "killed":
        for process in (*nodes[1].family, nodes[1].process):  # the rank first, or it would save
            process.kill()
    else:
        ip(f"-n {NODES[1]} link set cable down")
    assert "rank 1 was killed, or its machine cannot be reached" in nodes[0].failure()
    nodes[1].failure()


def test_a_file_that_one_node_lacks_ends_both(start, model, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "p.csv").write_text("question,answer\nOne?,1\n")
    arguments = train_arguments(model, tmp_path / "run", "data.source=p.csv")
    for node in start(arguments, [tmp_path, tmp_path / "elsewhere"]):
        node.process.wait(600)
        assert "there is no file" in node.failure()


def test_a_run_folder_that_the_nodes_do_not_share_is_refused(start, model, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for node in start(train_arguments(model, "run"), [tmp_path, tmp_path / "elsewhere"]):
        node.process.wait(600)
        assert "a disk that all the nodes share" in node.failure()

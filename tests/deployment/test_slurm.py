"""A sharded FP8 source through a real Slurm."""

import os
import re
import shlex
from collections import Counter

import pytest
from fp8_models import deepseek_checkpoint
from support import ROOT, build, command, require, run

pytestmark = pytest.mark.slow

ONE_NODE = ROOT / "dev" / "one-node-slurm"
PROFILE = ["--profile", ROOT / "profiles" / "slurm"]
# This Slurm keeps no accounts, and has nobody else to be polite to.
SITE = [
    *("--slurm-status-command", "squeue", "--slurm-no-account"),
    *("--slurm-init-seconds-before-status-checks", "1", "--seconds-between-status-checks", "1"),
]
SHARDS = 3


@pytest.fixture(scope="module", autouse=True)
def slurm():
    for program in ("slurmctld", "slurmd", "munged", "ip", "unshare"):
        require(program)
    if os.geteuid() != 0:
        pytest.skip("Slurm's daemons need root")


@pytest.fixture(scope="module")
def cluster_run(tmp_path_factory):
    """The working folder, Snakemake's run, and Slurm's record of each job."""
    folder = tmp_path_factory.mktemp("cluster")
    source = deepseek_checkpoint(folder / "my $HOME model", layers=SHARDS - 2)
    line = shlex.join(command(folder, "output/bf16", *PROFILE, *SITE, source=source))
    result = run([ONE_NODE, "sh", "-c", f"{line} && scontrol -o show job > jobs.txt"], cwd=folder)
    records = (folder / "jobs.txt").read_text().splitlines()
    return folder, result, [dict(re.findall(r"(\S+?)=(\S*)", record)) for record in records]


def rule_of(job):
    return re.fullmatch(r"rule_(\w+?)_wildcards_.*", job["Comment"])[1]


def test_the_bytes_are_those_of_a_local_build(cluster_run, tmp_path):
    folder, _, _ = cluster_run
    local = build(tmp_path, "bf16", source=folder / "my $HOME model")
    sums = (local / "SHA256SUMS").read_text()
    assert sums.count(".safetensors\n") == SHARDS
    assert (folder / "output/bf16/SHA256SUMS").read_text() == sums
    run(["sha256sum", "-c", "SHA256SUMS"], cwd=folder / "output/bf16")


def test_only_light_rules_run_on_the_submitting_node(cluster_run):
    _, result, jobs = cluster_run
    local = set(re.findall(r"^local(?:rule|checkpoint) (\w+):$", result.text, re.M))
    assert local == {"stamp", "check_source", "publish_folder"}
    submitted = Counter(map(rule_of, jobs))
    assert submitted["dequantize_fp8"] == SHARDS
    assert set(submitted) == {"plan", "dequantize_fp8", "link_output"}
    assert {job["JobState"] for job in jobs} == {"COMPLETED"}


def test_each_rules_memory_time_and_threads_reach_slurm(cluster_run):
    _, result, jobs = cluster_run
    asked = {}
    for rule, body in re.findall(r"^(?:rule|checkpoint) (\w+):\n((?: .*\n)+)", result.text, re.M):
        values = dict(re.findall(r"\b(threads|mem_mb|runtime)(?:: |=)(\d+)", body))
        asked[rule] = int(values.get("threads", 1)), int(values["mem_mb"]), int(values["runtime"])
    assert asked["plan"][0] > 1
    for job in jobs:
        threads, megabytes, minutes = asked[rule_of(job)]
        assert job["CPUs/Task"] == str(threads)
        assert job["MinMemoryNode"] in (f"{megabytes}M", f"{megabytes / 1024:g}G")
        assert job["TimeLimit"] == f"{minutes // 60:02}:{minutes % 60:02}:00"


def test_the_one_node_slurm_returns_the_commands_status_and_leaves_no_process(tmp_path):
    script = "readlink /proc/self/ns/pid; sbatch --quiet -o /dev/null --wrap 'sleep 600'; exit 3"
    result = run([ONE_NODE, "sh", "-c", script], check=False, cwd=tmp_path)
    assert result.returncode == 3, result.text
    namespaces = run(["lsns", "--type", "pid", "--noheadings", "--output", "NS"]).text.split()
    assert re.search(r"pid:\[(\d+)\]", result.text)[1] not in namespaces

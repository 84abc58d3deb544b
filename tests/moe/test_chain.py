"""The three folders through Snakemake."""

import subprocess

import fp8_models as fp8
import pytest
from fp8_models import files_of
from support import build, snakemake

RULES = {"bf16": "dequantize_fp8", "merged": "merge_mtp", "experts": "pack_experts"}


@pytest.mark.slow
def test_an_edit_redoes_one_shard_or_layer_and_damage_is_repaired(tmp_path):
    source = fp8.deepseek_checkpoint(tmp_path / "source")
    settings = {"source": source, "quantized": fp8.dropped_mtp(tmp_path / "quantized", source)}
    output = tmp_path / "work/output"

    def run():
        jobs = snakemake(output.parent, *(f"output/{name}" for name in RULES), **settings).jobs
        for name in RULES:
            check = ["sha256sum", "-c", "--quiet", "SHA256SUMS"]
            subprocess.run(check, cwd=output / name, check=True)
            assert fp8.read_json(output / f"{name}.provenance.json")
        return [jobs[rule] for rule in RULES.values()]

    # bf16 and merged share the MTP shard's part. Built at once, either could encode it.
    assert snakemake(output.parent, "output/bf16", **settings).jobs["dequantize_fp8"] == 5
    assert run() == [0, 2, 2]

    fp8.edit(source, "model.layers.2.mlp.experts.1.up_proj.weight")
    assert run() == [1, 0, 1]
    expected = {name: files_of(build(tmp_path / "fresh", name, **settings)) for name in RULES}
    assert {name: files_of(output / name) for name in RULES} == expected

    (output / "bf16/model-00002-of-00005.safetensors").unlink()
    (output / "merged/mtp-1.safetensors").write_bytes(b"damaged")
    (output / "experts/compute_buffers/layer01.up_proj.weight.bin").write_bytes(b"damaged")
    run()
    assert {name: files_of(output / name) for name in RULES} == expected

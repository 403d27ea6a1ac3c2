import json
import subprocess
import sys
from pathlib import Path

import psutil
from PIL import Image

from tests.batch.inference.tables import numbered_table, start_run, wait_for_a_chunk
from tests.batch.test_ray import assert_private
from tests.driving import command


def test_a_cluster_that_loses_a_node_gives_the_rows_of_a_local_run(embedder, tmp_path):
    source = numbered_table(tmp_path / "in.csv", 30_000)
    command("run", embedder[1], "--input", source, "-o", tmp_path / "here.parquet", "--threads", 1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, Path(__file__).parents[1] / "two_nodes.py"], **pipes) as cluster:
        address, _ = cluster.stdout.readline().split()
        assert_private(psutil.Process(cluster.pid))
        with start_run(embedder[1], "--input", source, "-o", tmp_path / "ray.parquet", "--ray", address) as run:
            wait_for_a_chunk(run)
            print(file=cluster.stdin, flush=True)
            try:
                errors = run.communicate(timeout=120)[1]
            finally:
                run.kill()
    assert run.returncode == 0, errors
    assert (tmp_path / "ray.parquet").read_bytes() == (tmp_path / "here.parquet").read_bytes()


def test_files_travel_to_the_actors_and_a_bad_one_keeps_its_name(colours, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (9, 9), "blue").save(tmp_path / "photos/a.png")
    (tmp_path / "photos/b.png").write_text("no image")
    done = command(
        "run", colours, "--input", "photos", "-o", "out.jsonl", "--ray", "local", "--json", cwd=tmp_path, status=1
    )
    good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert good["answer"][0]["label"] == "blue"
    assert bad["error"].startswith("photos/b.png is truncated")
    assert json.loads(done.stdout)["failed"] == 1

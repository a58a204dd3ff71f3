import gzip
import json
import time
from functools import partial
from pathlib import Path

import pytest

from jumar.data.loader import DataLoader
from jumar.errors import InputError
from jumar.runs.folder import RunFolder
from jumar.runs.profile import chrome
from jumar.runs.profile.digest import Digest, digest
from jumar.runs.profile.store import summaries_of_run
from jumar.runs.profile.summary import Summary
from tests.support.commands import Fault
from tests.support.scenarios import Scenario


def event(name, start, length, cat="cpu_op", tid=1):
    return {"ph": "X", "name": name, "cat": cat, "ts": start * 1000, "dur": length * 1000, "pid": 1, "tid": tid}


def trace(path, *events):
    path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": [{"ph": "M", "name": "process_name"}, *events]}))
    return path


def milliseconds(found):
    return [round(1000 * time, 3) for time in (found.compute, found.communication, found.data, found.idle)]


def ranking(found):
    return [(operator.name, round(operator.seconds * 1000, 3), operator.calls) for operator in found.operators]


def test_a_cpus_trace_is_split_and_ranked_by_own_time(tmp_path):
    events = [
        event("aten::zeros", 0, 5),  # before the step
        event("jumar::step", 10, 100, "user_annotation"),
        event("jumar::data", 10, 20, "user_annotation"),
        event("autograd::engine::evaluate_function: Node", 30, 70),
        event("aten::linear", 30, 30),
        event("aten::mm", 32, 24),
        event("gloo:all_reduce", 50, 35, "user_annotation", tid=2),  # 10 of it under aten::linear
        event("aten::mm", 90, 4),
        event("mkldnn::_linear_pointwise", 100, 3),
    ]
    found = digest(trace(tmp_path / "trace.json", *events), 0)
    assert milliseconds(found) == [37, 25, 20, 18]
    assert ranking(found)[:2] == [("aten::mm", 28, 2), ("aten::linear", 6, 1)]


def test_on_a_gpu_only_kernels_compute_and_hidden_waits_do_not_count(tmp_path):
    events = [
        event("jumar::step", 0, 100, "user_annotation"),
        event("jumar::data", 0, 30, "user_annotation"),  # the device is at work for the last 10
        event("jumar::data", 70, 30, "gpu_user_annotation", tid=7),
        event("aten::mm", 0, 100),
        event("gemm", 20, 30, "kernel", tid=7),
        event("ncclDevKernel_AllGather", 40, 30, "kernel", tid=8),
    ]
    found = digest(trace(tmp_path / "trace.json", *events), 0)
    assert milliseconds(found) == [30, 20, 20, 30] and ranking(found) == [("gemm", 30, 1)]


def ascend_output(folder, rank, computing, waiting):
    """With the columns of torch_npu's _csv_headers.py and _trace_step_time_parser.py."""
    (output := folder / f"host_{9 - rank}_ascend_pt/ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
    (output.parent / f"profiler_info_{rank}.json").write_text("{}")
    (output / "step_trace_time.csv").write_text(
        "Device_id,Step,Computing,Communication(Not Overlapped),Overlapped,Communication,Free,Stage,Bubble,"
        "Communication(Not Overlapped and Exclude Receive),Preparing\n"
        f"{rank},,{computing},{waiting},500,{waiting + 500},1000,9000,0,{waiting},40\n"
    )
    (output / "kernel_details.csv").write_text(
        "Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Wait Time(us),Block Num\n"
        "0,aclnnMatmul_1,MatMulV2,AI_CORE,1700000000000000.5\t,1500,2,24\n"
        "0,aclnnMatmul_2,MatMulV2,AI_CORE,1700000000002000.5\t,1500,2,24\n"
        "0,aclnnIndexPut,IndexPut,AI_CPU,1700000000004000.5\t,1000,2,1\n"
        "0,hcom_allGather__1_0,hcom_allGather_,HCCL,1700000000005000.5\t,9000,0,0\n"
        ",,,,,13000,,\n"
    )
    return output


def test_ascends_tables_are_read_for_all_ranks(job):
    for rank, times in enumerate([(4000, 4000), (7500, 500), (4100, 3900)]):
        ascend_output(Path("traces"), rank, *times)
    printed = job.command("report", "traces")
    assert "on 3 ranks: 0.009 s" in printed and "compute 58%  communication 31%  data wait 0%  idle 11%" in printed
    assert "75.0%        9.0 ms       6 x  MatMulV2 (AI_CORE)" in printed and "hcom" not in printed
    assert "Rank 1 is slow: the others wait 0.00345 s for it, mostly for its compute time." in printed
    assert "25% of the operators' time is on the AI CPU: IndexPut." in printed
    assert "Communication that" not in printed  # it is the wait for rank 1


def test_ascends_timeline_adds_the_wait_for_data(tmp_path):
    output = ascend_output(tmp_path, 0, 4000, 4000)
    events = [
        event("jumar::step", 0, 20),
        event("jumar::data", 0, 9),
        event("Computing", 10, 4, ""),
        event("Communication", 12, 6, ""),
    ]
    (output / "trace_view.json").write_text(json.dumps([e | {"ts": f"{e['ts'] + 17 * 10**14}.000"} for e in events]))
    assert milliseconds(digest(output, 0)) == [4, 4, 9, 3]


def test_an_even_step_has_no_finding():
    ranks = [Digest(rank=rank, compute=9 + rank / 10, communication=1 - rank / 10, data=0.2) for rank in range(4)]
    assert [finding for finding, _ in Summary("step 1", ranks).findings()] == ["No bottleneck was found."]


def test_one_ranks_slow_loader_is_laid_to_that_rank_alone():
    ranks = [Digest(rank=0, compute=4, communication=6), Digest(rank=1, compute=4, data=6)]
    ((finding, _),) = Summary("step 1", ranks).findings()
    assert finding == "Rank 1 is slow: the others wait 6 s for it, mostly for its data wait."


def test_a_trace_is_read_in_pieces_and_compressed(tmp_path, monkeypatch):
    path = trace(tmp_path / "trace.json", *(event('aten::"]}é', start, 1) for start in range(0, 600, 2)))
    monkeypatch.setattr(chrome, "_PIECE", 37)
    monkeypatch.setattr(chrome, "_LARGEST_EVENT", 300)
    (packed := tmp_path / "trace.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert ranking(digest(path, 0)) == ranking(digest(packed, 0)) == [('aten::"]}é', 300, 300)]


@pytest.mark.parametrize(
    "text", ["", "{}", "[]", "[1]", '[{"ph": "X"}]', '{"traceEvents": [{"ph": "X", "ts": 1', "[" * 9999]
)
def test_what_is_no_trace_is_refused(tmp_path, text):
    (tmp_path / "trace.json").write_text(text)
    with pytest.raises(InputError, match=r"trace\.json"):
        digest(tmp_path / "trace.json", 0)


def test_a_planted_slow_loader_is_found_by_the_run_and_by_the_report(job, monkeypatch):
    job.recipe(task="pretrain", data={"train": job.rows([{"text": "abc"}])}, train={"steps": 2, "batch_size": 1})
    take, delays = DataLoader.take, iter([0, 3])  # it is found unless the rest of the step takes 27 s
    monkeypatch.setattr(DataLoader, "take", lambda *args: time.sleep(next(delays)) or take(*args))
    printed = job.train("profile={steps: [2], memory: true, shapes: true}")
    summary = printed[printed.index("Profile of step 2") : printed.index("The model is in")].strip()
    assert "Waiting for data takes" in summary and "aten::" in summary
    recorded = Path("run/profile/step-2-rank-0.json").read_text()
    assert "[memory]" in recorded and "Input Dims" in recorded
    assert summary in job.command("report", "run")
    Path("run/profile.json").unlink()
    assert summary in job.command("report", "run") and summary in job.command("report", "run/profile")


def test_a_planted_slow_rank_is_named(tmp_path, tiny):
    job = Scenario(tmp_path, tiny(), train={"steps": 2, "save_every": 0})
    # It is named unless the rest of the step takes 36 s.
    slow = Fault("jumar.learner.model_runner:ModelRunner.accumulate", partial(time.sleep, 4), call=2, rank=1)
    printed = job.train("run", "parallel.devices=2", "profile.steps=[2]", faults=[slow]).succeeds().out
    assert "Profile of step 2 on 2 ranks" in printed and "Rank 1 is slow" in printed
    ((waiting, late),) = (summary.ranks for summary in summaries_of_run(RunFolder(tmp_path / "run"), False))
    assert late.idle >= 4 and waiting.communication > late.communication


def test_only_chosen_ranks_record(tmp_path, tiny):
    job = Scenario(tmp_path, tiny(), train={"steps": 1})
    printed = job.train("run", "parallel.devices=2", "profile={steps: [1], ranks: [1]}").succeeds().out
    assert [path.name for path in (tmp_path / "run/profile").iterdir()] == ["step-1-rank-1.json"]
    assert "Profile of step 1:" in printed


def test_a_profile_that_cannot_be_taken_says_so(job):
    job.recipe(task="pretrain", data={"train": job.rows([{"text": "abc"}])}, train={"steps": 1})
    assert "ranks are 0 to 0" in job.train("profile.ranks=[1]", status=2)
    assert "profile.steps begins at 5, after the run's last step, 1." in job.train("profile.steps=[5]")

import json

import onnx
import pytest

from pytest_nnperf import generate
from pytest_nnperf.subjects.generation import loop, subject
from tests import decoders, needs

TEST = "def test_model(nnperf): nnperf.generate({model!r}, prompt_tokens=9, new_tokens=5{more})"


def genai(path):
    needs.packages("onnxruntime_genai")
    return decoders.genai_folder(path)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "subject",
    [
        lambda path: decoders.optimum(),
        lambda path: decoders.fused(),
        genai,
        lambda path: decoders.encoder_decoder(path, merged=False),
        lambda path: decoders.encoder_decoder(path, merged=True),
    ],
    ids=["optimum", "fused", "genai", "split", "merged"],
)
def test_each_kind_is_timed_and_profiled(tmp_path, subject, batch):
    result = generate(subject(tmp_path / "lm"), prompt_tokens=9, new_tokens=5, batch=batch, runs=4, device="cpu")
    assert result.tokens_per_s == pytest.approx(batch / result.per_token_s)
    assert result.timing.median_s == pytest.approx(result.first_token_s + 4 * result.per_token_s)
    for phase in (result.prefill, result.decode):
        assert all(op.kernel or op.fused_into is not None for op in phase.ops if op.macs)
    assert "of bandwidth measured here" in result.view(width=400)


@pytest.fixture
def phases(project, monkeypatch):
    """Each step really runs, and takes the seconds that `cost` gives for its loop and its phase."""
    real = loop.PhaseRunner._once

    def once(runner):
        real(runner)
        return (project.cost(runner._loop, "decode" if runner._steps else "prefill"),) * 2

    monkeypatch.setattr(loop.PhaseRunner, "_once", once)
    project.cost = lambda loop, phase: 1e-3
    project.save(decoders.fused())
    project.test(TEST.format(model="model.onnx", more=""))
    return project


def failures(result):
    return {(each["metric"], each.get("part", "")) for each in result.tests[0]["checks"] if each["verdict"] == "fail"}


def test_unchanged_and_retrained_pass_on_one_baseline_and_one_twin(phases):
    phases.record_or_copy()
    assert len(phases.files()) == 2
    for seed in (0, 1):
        phases.save(decoders.fused(seed))
        result = phases.check()
        assert (result.ret, result.verdicts["first_token"], result.verdicts["per_token"]) == (0, "pass", "pass")


@pytest.mark.quick
def test_logits_for_every_position_fail_in_prefill_alone(phases):
    phases.record_or_copy()
    phases.save(decoders.fused(every_position=True))
    result = phases.check()
    assert ("flops", "prefill") in failures(result) and ("flops", "decode") not in failures(result)
    assert result.tests[0]["op_diff"][0]["name"] == "head/MatMul"


@pytest.mark.parametrize(("phase", "metric"), [("prefill", "first_token"), ("decode", "per_token")])
def test_a_slower_phase_fails_by_itself(phases, phase, metric):
    phases.record_or_copy()
    phases.configure("optimization = 'none'")

    def cost(loop, running):
        return 2e-3 if running == phase and loop._first.session._spec.optimization == "none" else 1e-3

    phases.cost = cost
    assert failures(phases.check()) - {("mean_latency", phase)} == {(metric, phase)}


def test_the_old_side_runs_with_the_old_genai_config(phases, monkeypatch):
    folder, real = genai(phases.path / "lm"), loop._GenaiLoop.__init__

    def opening(self, tokens, folder, max_length):
        real(self, tokens, folder, max_length)
        with open(f"{folder}/genai_config.json") as file:
            self.shares = json.load(file)["search"]["past_present_share_buffer"]

    monkeypatch.setattr(loop._GenaiLoop, "__init__", opening)
    phases.cost = lambda loop, phase: 2e-3 if phase == "decode" and not loop.shares else 1e-3
    phases.test(TEST.format(model="lm", more=""))
    phases.record()
    assert phases.check().ret == 0
    decoders.genai_folder(folder, shares_buffer=False)
    result = phases.check()
    assert ("per_token", "decode") in failures(result) and ("first_token", "prefill") not in failures(result)
    assert "past_present_share_buffer in genai_config.json was True, and is now False" in result.words
    assert result.tests[0]["op_diff"][0]["op_type"] == "GroupQueryAttention"


def test_a_larger_cache_fails(phases):
    phases.record_or_copy()
    phases.edit_baseline(lambda data: data["counts"].update(kv_cache_bytes=data["counts"]["kv_cache_bytes"] // 2))
    assert failures(phases.check()) == {("kv_cache_bytes", "decode")}


def test_other_lengths_are_not_compared_silently(phases):
    phases.record_or_copy()
    phases.test(TEST.format(model="model.onnx", more=", batch=2"))
    result = phases.check()
    assert result.ret == 1 and ("inputs", "prefill") in failures(result)


@pytest.mark.parametrize(("limit", "code"), [("5.1ms", 0), ("4.9ms", 1)])
def test_a_latency_budget_limits_the_whole_generation(phases, limit, code):
    phases.record_or_copy()
    phases.test(f"@pytest.mark.latency_budget({limit!r})\n" + TEST.format(model="model.onnx", more=""))
    assert phases.check().ret == code


def test_an_encoder_and_its_decoders_replay_from_one_twin(phases):
    decoders.encoder_decoder(phases.path / "t5", merged=False)
    phases.test(TEST.format(model="t5", more=""))
    phases.record()
    phases.configure("optimization = 'basic'")
    decoders.encoder_decoder(phases.path / "t5", merged=True)
    result = phases.check()
    assert (len(phases.files()), result.verdicts["first_token"], result.verdicts["per_token"]) == (2, "pass", "pass")


def test_parity_compares_the_first_logits(phases):
    phases.save(decoders.fused(), "old.onnx")
    phases.test(TEST.format(model="model.onnx", more=", reference='old.onnx', parity={'cosine': 0.999}"))
    assert phases.check().ret == 0
    phases.save(decoders.fused(seed=1))
    assert {part for _, part in failures(phases.check())} == {"prefill"}


def test_a_report_opens_again_with_its_phases(phases, cli):
    phases.record_or_copy()
    phases.save(decoders.fused(wide=128))
    phases.check()
    for format in ("text", "markdown", "html"):
        code, out, _ = cli("report", "report.json", f"--format={format}")
        assert code == 1 and "flops in prefill" in out and "flops in decode" in out


def test_against_a_revision_and_in_the_log(phases, repo, cli):
    repo.of_a_graph()
    phases.save(decoders.fused())
    phases.test(TEST.format(model="model.onnx", more=""))
    repo.record()
    phases.save(decoders.fused(wide=128))
    repo.record()
    assert "flops in decode" in phases.check("--nnperf-against=HEAD~1").words
    assert "mlp" in cli("log")[1]


def test_the_command(phases, cli):
    code, out, _ = cli("profile", "model.onnx", "--prompt-tokens=9", "--new-tokens=5")
    assert code == 0 and "tokens per second" in out and "1,000.0" in out
    phases.save(decoders.fused(wide=128), "wide.onnx")
    assert cli("diff", "model.onnx", "wide.onnx", "--new-tokens=5")[0] == 1


def test_counts_are_gated_with_the_weights_absent(phases):
    def without_weights(model):
        onnx.save(model, phases.path / "model.onnx", save_as_external_data=True, location="weights")
        (phases.path / "weights").unlink()

    phases.configure("tolerance = { latency = 'off', drift = 'off' }")
    without_weights(decoders.fused())
    phases.record()
    assert phases.check().ret == 0
    without_weights(decoders.fused(wide=128))
    assert ("flops", "decode") in failures(phases.check())


def test_a_genai_folder_opens_where_links_cannot_be_made(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr("pathlib.Path.symlink_to", refuse)
    assert generate(genai(tmp_path / "lm"), prompt_tokens=4, new_tokens=2, device="cpu", runs=1).first_token_s


@pytest.mark.parametrize(("configured", "fitting", "used"), [(4096, 9999, 4096), (4096, 100, 100), (3, 9999, 6)])
def test_genai_reserves_the_configs_cache_up_to_a_limit(tmp_path, monkeypatch, clock, configured, fitting, used):
    lengths, real = set(), loop._GenaiLoop.__init__

    def opening(self, tokens, folder, max_length):
        real(self, tokens, folder, max_length)
        lengths.add(max_length)

    monkeypatch.setattr(loop._GenaiLoop, "__init__", opening)
    monkeypatch.setattr(subject, "_MAX_RESERVED_BYTES", decoders.cache_bytes(fitting))
    config = {"search.max_length": configured}
    result = generate(genai(tmp_path / "lm"), prompt_tokens=4, new_tokens=2, device="cpu", runs=1, genai_config=config)
    assert lengths == {used} and result.kv_cache_bytes == decoders.cache_bytes(max(configured, 5))
    assert ("measured memory are for 100 tokens" in " ".join(result.notes)) == (used < configured)

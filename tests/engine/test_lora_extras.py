"""These tests compare new tokens, whole modules and adapters on experts with a `peft` loop."""

import pytest
import torch
from safetensors.torch import load_file

from orchestrator.commands.setup.workload import workload
from orchestrator.model.adapter_export import save_adapter
from orchestrator.model.notes import model_notes
from orchestrator.state.checkpoint import Checkpoint
from orchestrator.state.shards import TensorShard
from strategies import UserError
from tests.support.memory import peaks
from tests.support.model_folders import tensors_of
from tests.support.reference import assert_same_curve, single_process
from tests.support.runs import VOCABULARY, Run, layout, random_rows, save_model
from tests.support.snapshots import merged, train_with_snapshots

peft = pytest.importorskip("peft")
from tests.support import adapters  # noqa: E402
from tests.support.adapters import EXPERTS, NEW_TOKENS, save_base  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
LORA = {"lora.rank": 3, "lora.alpha": 24, "lora.targets": ["q_proj", "o_proj"]}
TOKENS = {"model.new_tokens": NEW_TOKENS}
NEW = [VOCABULARY, VOCABULARY + 1]
UNTIED = {"tie_word_embeddings": False}
PP_TP_ZERO = {"dp": 2, "pp": 2, "tp": 2, "zero": 3}
CASES = {
    "new rows, tied and scaled, and norms": (
        ("gemma3_text", {"pad_token_id": 256}),
        {"model.new_tokens": [*NEW_TOKENS, "<s>"], "lora.train_also": ["norm", "q_norm"]},
        {"trainable_token_indices": [*NEW, 256], "modules_to_save": ["norm", "q_norm"]},
        [PP_TP_ZERO, {"tp": 2, "sequence_parallel": True, "offload": "cpu"}],
    ),
    "new rows in a head with a bias": (
        ("phi", UNTIED),
        TOKENS | {"lora.targets": ["q_proj", "dense"]},
        {
            "trainable_token_indices": {"embed_tokens": NEW, "lm_head": NEW},
            "target_modules": ["q_proj", "dense"],
        },
        [{"pp": 2, "tp": 2, "pp_schedule": "gpipe"}],
    ),
    "a whole tied embedding and whole blocks": (
        ("llama", {}),
        TOKENS | {"lora.train_also": ["lm_head", "mlp", "up_proj"]},
        {"modules_to_save": ["embed_tokens", "lm_head", "mlp"], "ensure_weight_tying": True},
        [PP_TP_ZERO, {"pp": 2, "pp_schedule": "zero_bubble"}],
    ),
    "mixtral's experts and routers, a whole embedding and new rows in the head": (
        ("mixtral", UNTIED),
        TOKENS
        | {"lora.targets": ["q_proj", "experts"], "lora.train_also": ["gate", "embed_tokens"]},
        {
            "target_modules": ["q_proj"],
            "target_parameters": EXPERTS,
            "modules_to_save": ["gate", "embed_tokens"],
            "trainable_token_indices": {"lm_head": NEW},
        },
        [{"dp": 2, "ep": 2, "pp": 2, "tp": 2, "zero": 3}],
    ),
    "qwen3_moe's experts alone, in grouped matmuls": (
        ("qwen3_moe", {}),
        TOKENS | {"lora.targets": "experts"},
        {"target_modules": [], "target_parameters": EXPERTS, "trainable_token_indices": NEW},
        [{"dp": 2, "ep": 2, "tp": 2, "sequence_parallel": True}, {"dp": 4, "zero": 3}],
    ),
    "one weight of gpt-oss's experts, and its routers": (
        ("gpt_oss", {}),
        TOKENS | {"lora.targets": ["q_proj", "gate_up_proj"], "lora.train_also": "router"},
        {
            "target_modules": ["q_proj"],
            "target_parameters": EXPERTS[:1],
            "modules_to_save": ["router"],
            "trainable_token_indices": NEW,
        },
        [{"dp": 2, "ep": 2, "pp": 2, "tp": 2, "recompute": "full"}],
    ),
}


def with_our_first_adapters(model, run):
    """Copies only the random `lora_A` matrices. All else starts as `peft` starts it."""
    start, folder = run.spec.initial_weights, run.folder / "first"
    folder.mkdir()
    save_adapter(start.lora, start.model, start.open(), folder, None, None)
    ours = load_file(folder / "adapter_model.safetensors")
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.data.copy_(ours[name.replace(".default", "")])
    return model


def saved_tensor(source, name, shape):
    source.load_into(shard := TensorShard.whole(name, torch.empty(shape)))
    return shard.data


@pytest.mark.parametrize("case", CASES)
def test_it_matches_peft_and_its_adapter_loads_again(tmp_path, case):
    (family, sizes), keys, fields, layouts = CASES[case]
    base, rows = save_base(tmp_path / "base", family, **sizes), adapters.rows_with_new_tokens()
    run = Run.create(tmp_path, base, rows, LORA | keys)
    assert run.spec.kernels.grouped_experts or family != "qwen3_moe"
    assert bool(run.spec.kernels.fused_loss) == (family != "phi")
    reference = adapters.peft_model(base, 2, **{"target_modules": LORA["lora.targets"]} | fields)
    curve, _ = single_process(with_our_first_adapters(reference, run), rows)
    metrics, in_memory = [], None
    for number, split in enumerate(layouts, 1):  # A second layout takes over after step 2.
        until = 2 if number < len(layouts) else None
        ranks = train_with_snapshots(run, layout(2, micro_batch=4, **split), in_memory, until)
        metrics, in_memory = metrics + ranks[0].metrics, merged(*(rank.live for rank in ranks))
    assert_same_curve(metrics, curve)

    checkpoint = Checkpoint(run.spec.checkpoint_dir.latest())
    slots = {n: shape for n, shape in checkpoint.shapes().items() if n.startswith("exp_avg.")}
    trained = sum(p.numel() for p in reference.parameters() if p.requires_grad)
    assert sum(torch.Size(shape).numel() for shape in slots.values()) == trained
    adapter = adapters.assert_exports_match(run, reference, rows)
    if "trainable_token_indices" in fields:
        name = "lm_head.weight" if sizes == UNTIED else "model.embed_tokens.weight"
        assert run.weights()[name][:256].equal(tensors_of(base)[name][:256])

    keys = {"lora.load": str(adapter), "model.tokenizer": str(adapter)}
    again = Run.create(tmp_path / "again", base, rows, keys).spec.initial_weights.open()
    for slot, shape in slots.items():
        name = slot.replace("exp_avg.", "model.", 1)
        assert saved_tensor(again, name, shape).equal(saved_tensor(checkpoint, name, shape))


def test_all_linear_leaves_the_experts_alone_and_the_run_says_so(tmp_path):
    base = save_base(tmp_path / "base", "qwen2_moe", num_experts=4, moe_intermediate_size=8)

    def chosen(targets):
        run = Run.create(tmp_path, base, random_rows(), LORA | {"lora.targets": targets})
        spec = run.spec
        notes = " ".join(model_notes(spec.config, run.model, spec.initial_weights, for_chat=False))
        lora = spec.initial_weights.lora
        return len(lora.targets), len(lora.experts), "lora.targets=[all-linear,experts]" in notes

    assert chosen("all-linear") == (16, 0, True)
    assert chosen(["down_proj"]) == (2, 0, True)  # These are the shared experts.
    assert chosen(["all-linear", "experts"]) == (16, 4, False)
    assert chosen(r".*\.1\..*(q_proj|experts\.down_proj)") == (1, 1, False)
    for keys, message in [
        ({"lora.targets": "experts", "lora.dropout": 0.1}, "Set lora.dropout=0"),
        ({"lora.targets": ["gate"]}, "experts.down_proj. To train that module whole"),
        ({"lora.train_also": ["nrom"]}, "has nrom, which matches none of: .*, norm, lm_head"),
        ({"lora.train_also": ["layers"]}, "a list of modules"),
        ({"lora.train_also": ["self_attn"]}, "no adapter is left"),
        ({"lora.train_also": ["norm"], "lora.rank": 0}, "needs LoRA"),
    ]:
        with pytest.raises(UserError, match=message):
            Run.create(tmp_path, base, random_rows(), LORA | keys)


@pytest.mark.parametrize(
    ("family", "keys", "fields"),
    [
        ("llama", {"lora.train_also": "lm_head"}, {}),
        ("mixtral", {"lora.targets": "experts"}, {"dp": 2, "ep": 2, "zero": 1}),
    ],
)
def test_the_planner_knows_the_memory(tmp_path, family, keys, fields):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 8000}
    sizes |= UNTIED if family == "mixtral" else {}
    model = save_model(tmp_path / "m", family, num_hidden_layers=6, **sizes)
    batch = {"train.global_batch": 4, "data.seq_len": 4, "train.precision": "bf16"}
    settings = batch | keys | {"cluster.gpu_memory_gib": 1, "lora.rank": 16}
    run = Run.create(tmp_path, model, random_rows([4] * 4), settings)
    assert workload(run.spec, run.model).model.traced
    assert peaks(run, layout(6, micro_batch=1, **fields))  # `peaks` compares with the estimate.

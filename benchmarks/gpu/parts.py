"""The parts, the most important first. A part times some workloads, or runs some engine tests."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    summary: str
    workloads: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()
    """Regular expressions for the ids of tests in tests/engine, in the order in which they run."""


PARTS = {
    "llama": Part(
        "The 1B Llama on whole rows and on packed chat, and the stall of its snapshot",
        workloads=("llama-1b", "llama-1b-chat"),
    ),
    "kernels": Part(
        "Each fast path against its reference",
        tests=("test_kernels.py", "test_packed_documents_and_a_loss_in_chunks"),
    ),
    "layouts": Part(
        "DP, each pipeline schedule, TP, SP, CP, EP, ZeRO 1 to 3, offload and packed rows",
        tests=(
            "test_the_loss_is_one_mean_over_all_tokens",
            "test_ten_rows_on_three_replicas",
            r"test_family_under_tp\[llama",
            "test_norms_under_sp",
            "test_labels_are_shifted_before_cp",
            "test_expert_gradients_are_not_scaled",
            r"test_family_under_pp_with_zero_3\[llama",
            r"test_schedule\[",
            "test_offload_has_every_micro_batch",
            "test_packed_documents_do_not_see_each_other",
            "test_cp_with_packed_documents",
            "test_dropout_differs_between_replicas",
        ),
    ),
    "recovery": Part(
        "A killed and a frozen rank, an abort, new groups, snapshots and checkpoints",
        tests=(
            "test_a_rank_is_cut_free",
            "test_abort.py",
            "test_state_streams_through_memory",
            "test_any_replica_of_ddp",
            "test_a_checkpoint_that_is_written_during_the_next_step",
            "test_each_step_under_another_layout",
        ),
    ),
    "small": Part(
        "The 135M Llama and Gemma 3 1B, both packed", workloads=("llama-135m", "gemma-1b")
    ),
    "moe": Part("Three layers of Qwen3-30B-A3B", workloads=("qwen3-moe",)),
    "lora": Part("The 8B Llama with LoRA", workloads=("llama-8b-lora",)),
    "compile": Part("Compiled layers, alone and under each layout", tests=("test_compile.py",)),
    "precision": Part(
        "bf16, fp16, fp8 and LoRA under mixed layouts",
        tests=(
            "test_half_precision_tracks_fp32",
            "test_fp8",
            "test_lora.py::test_it_gives_the_curve",
            "test_lora.py::test_in_bf16",
            "test_bf16_tracks_it",
            "test_the_loss_scale_halves",
        ),
    ),
    "mixed": Part(
        "Mixed layouts of 4 to 8 ranks, on ten families of models",
        tests=("test_mixed_layout", "test_a_checkpoint_of_one_mixed_layout"),
    ),
}

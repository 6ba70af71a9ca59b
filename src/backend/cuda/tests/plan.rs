use std::path::Path;

use super::super::plan::{plan, plan_for_size};
use super::super::room::GIB;
use super::*;
use crate::backend::{Lora, MemoryPlan, OptimizerPlace};

const H100: Room = Room::of_size(78 * GIB + GIB / 2);

fn qwen3(size: &str, lora: bool, gib: Option<f64>, max_tokens: usize) -> Setup {
    let config = Config::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("bench/qwen3-{size}.json"))).unwrap();
    Setup {
        training: Some(Training {
            lora: lora.then_some(Lora { rank: 16, alpha: 32.0, merged: true }),
            ..Training::default()
        }),
        workload: Workload { prompts: 32, answers_per_prompt: 8, longest_prompt: 200, max_tokens, eval_max_tokens: 0 },
        memory: MemoryLimits { gib, ..MemoryLimits::default() },
        ..setup(config)
    }
}

fn refusal(setup: &Setup) -> String {
    plan(setup, H100).unwrap_err().to_string()
}

#[test]
fn plans_stay_within_the_limit() {
    for (size, lora, gib, max_tokens, recompute) in [
        ("0.6b", false, None, 1024, false),
        ("0.6b", false, Some(16.0), 1024, false),
        ("0.6b", false, Some(16.0), 8192, true),
        ("4b", true, Some(24.0), 1024, true),
        ("4b", false, None, 1024, false),
        ("8b", true, None, 1024, false),
    ] {
        let planned = plan(&qwen3(size, lora, gib, max_tokens), H100).unwrap();
        let limit = gib.map_or(H100.gpu_bytes, |gib| gib as usize * GIB);
        assert!(planned.bytes.unwrap() as usize <= limit, "{size}: {planned:?}");
        assert!(planned.plan.kv_tokens >= 200 + max_tokens && planned.plan.micro_batch_tokens >= 199 + max_tokens);
        assert_eq!(planned.plan.recompute, recompute, "{size}: {planned:?}");
    }
}

#[test]
fn what_cannot_fit_is_refused_with_the_numbers() {
    let message = refusal(&qwen3("8b", false, Some(24.0), 1024));
    assert!(message.contains("memory.gib allows 24.0 GiB"), "{message}");
    let mut cramped = qwen3("0.6b", false, None, 1024);
    cramped.memory.kv_tokens = Some(1000);
    assert!(refusal(&cramped).contains("set it to 1232 or more"));
    cramped.config.hidden = 1000;
    assert!(refusal(&cramped).contains("hidden_size is 1000"));
}

#[test]
fn an_earlier_plan_is_kept_while_it_fits() {
    let earlier = MemoryPlan { micro_batch_tokens: 3000, kv_tokens: 200_000, recompute: true, ..MemoryPlan::default() };
    let resumed = |gib| Setup { earlier_plan: Some(earlier), ..qwen3("0.6b", false, gib, 1024) };
    assert_eq!(plan(&resumed(None), H100).unwrap().plan, earlier);
    assert!(plan(&resumed(Some(16.0)), H100).unwrap().plan.kv_tokens < earlier.kv_tokens);
}

#[test]
fn the_optimizer_moves_to_the_host_only_if_it_must_and_the_host_has_room() {
    for (size, gib, on_host) in [("0.6b", 16.0, false), ("0.6b", 8.0, true), ("1.7b", 16.0, true)] {
        let planned = plan(&qwen3(size, false, Some(gib), 1024), H100).unwrap();
        assert!(planned.plan.host_optimizer == on_host && planned.bytes.unwrap() <= (gib as u64) << 30, "{planned}");
        assert_eq!(plan_for_size(&qwen3(size, false, None, 1024), gib).unwrap().plan, planned.plan);
    }
    let mut setup = qwen3("1.7b", false, Some(16.0), 1024);
    let with_host = |setup: &Setup, gib| plan(setup, Room { host_bytes: Some(gib * GIB), ..H100 });
    assert!(with_host(&setup, 28).is_ok() && plan(&setup, Room { is_integrated: true, ..H100 }).is_err());
    let message = with_host(&setup, 27).unwrap_err().to_string();
    assert!(message.ends_with("on the host it needs 27.6 GiB there, and 27.0 GiB is available"), "{message}");
    setup.memory.optimizer = OptimizerPlace::Gpu;
    assert!(refusal(&setup).contains("for weights and optimizer state"));
}

#[test]
fn a_resumed_run_moves_its_optimizer_before_it_gives_up_its_plan() {
    let earlier = plan(&qwen3("0.6b", false, Some(16.0), 1024), H100).unwrap().plan;
    let resumed = Setup { earlier_plan: Some(earlier), ..qwen3("0.6b", false, Some(12.0), 1024) };
    assert_eq!(plan(&resumed, H100).unwrap().plan, MemoryPlan { host_optimizer: true, ..earlier });
}

#[test]
fn a_desktop_gets_room_unless_the_limit_is_set_or_the_plan_is_an_earlier_one() {
    let (headless, setup) = (Room::of_size(24 * GIB), qwen3("0.6b", false, None, 1024));
    let desktop = Room { has_display: true, ..headless };
    assert!(plan(&setup, desktop).unwrap().bytes.unwrap() <= 23 << 30);
    let full = plan(&setup, headless).unwrap();
    assert!(full.bytes.unwrap() > 23 << 30);
    assert_eq!(plan(&qwen3("0.6b", false, Some(24.0), 1024), desktop).unwrap().plan, full.plan);
    assert_eq!(plan(&Setup { earlier_plan: Some(full.plan), ..setup }, desktop).unwrap().plan, full.plan);
}

#[test]
fn an_adapter_stays_unmerged_where_two_copies_of_its_base_do_not_fit() {
    let [roomy, cramped] = [None, Some(24.0)].map(|gib| plan(&qwen3("8b", true, gib, 1024), H100).unwrap().plan);
    assert!(!roomy.unmerged && cramped.unmerged && !cramped.host_optimizer);
    let resumed = Setup { earlier_plan: Some(cramped), ..qwen3("8b", true, None, 1024) };
    assert_eq!(plan(&resumed, H100).unwrap().plan, cramped);
    assert!(plan(&Setup { weights: Format::Q8K.into(), ..qwen3("8b", true, Some(24.0), 1024) }, H100).is_err());
}

#[test]
fn a_quantized_base_fits_the_cards_that_people_own() {
    for (size, gib, max_tokens) in [("8b", 12.0, 1024), ("14b", 16.0, 1024), ("32b", 24.0, 384)] {
        let setup = qwen3(size, true, None, max_tokens).with_frozen_weights(Format::Q4K.into());
        plan_for_size(&setup, gib).unwrap_or_else(|error| panic!("{size}: {error}"));
    }
}

fn qwen35(gib: Option<f64>) -> Setup {
    let config = Config::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("bench/qwen3.5-0.8b.json")).unwrap();
    Setup { config, ..qwen3("0.6b", false, gib, 1024) }
}

#[test]
fn state_slots_share_the_pool_with_pages_and_shrink_with_it() {
    assert_eq!(plan(&qwen35(None), H100).unwrap().plan.state_slots, 256 + 32);
    assert_eq!(plan(&qwen3("0.6b", false, None, 1024), H100).unwrap().plan.state_slots, 0);
    let cramped = plan(&qwen35(Some(16.0)), H100).unwrap();
    let spare = (16 << 30) - cramped.bytes.unwrap();
    // One more answer would take at most two slots of 20 MB, and what it holds aside.
    assert!((2..256).contains(&cramped.plan.state_slots) && spare < 50 << 20, "{cramped}");
}

#[test]
fn a_delta_net_that_the_kernels_do_not_take_is_refused_by_key() {
    for (key, size) in [("linear_key_head_dim", 64), ("linear_conv_kernel_dim", 3), ("linear_num_value_heads", 4)] {
        let message = refusal(&setup(hybrid_with(json!({key: size}))));
        assert!(message.starts_with(&format!("{key} is {size} in this model")), "{message}");
    }
}

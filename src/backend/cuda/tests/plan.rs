use std::path::Path;

use super::super::plan::plan;
use super::*;
use crate::backend::{Lora, MemoryPlan};
use crate::error::BadInput;

const GIB: usize = 1 << 30;
const H100: usize = 78 * GIB;

fn qwen3(size: &str, lora: bool, gib: Option<f64>, max_tokens: usize) -> Setup {
    let config = Config::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("bench/qwen3-{size}.json"))).unwrap();
    Setup {
        training: Some(Training {
            lora: lora.then_some(Lora { rank: 16, alpha: 32.0, merged: true }),
            ..Training::default()
        }),
        workload: Workload { prompts: 32, answers_per_prompt: 8, longest_prompt: 200, max_tokens },
        memory: MemoryLimits { gib, ..MemoryLimits::default() },
        ..setup(config)
    }
}

fn refusal(setup: &Setup) -> String {
    plan(setup, H100).unwrap_err().downcast::<BadInput>().unwrap().0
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
        let limit = gib.map_or(H100 + GIB / 2, |gib| gib as usize * GIB);
        assert!(planned.bytes.unwrap() as usize <= limit, "{size}: {planned:?}");
        assert!(planned.plan.kv_tokens >= 200 + max_tokens && planned.plan.micro_batch_tokens >= 199 + max_tokens);
        assert_eq!(planned.plan.recompute, recompute, "{size}: {planned:?}");
    }
}

#[test]
fn what_cannot_fit_is_refused_with_the_numbers_and_the_cure() {
    let message = refusal(&qwen3("8b", false, Some(24.0), 1024));
    assert!(message.contains("memory.gib allows 24.0 GiB") && message.contains("[lora]"), "{message}");
    let mut cramped = qwen3("0.6b", false, None, 1024);
    cramped.memory.kv_tokens = Some(1000);
    assert!(refusal(&cramped).contains("set it to 1232 or more"));
    cramped.config.hidden = 1000;
    assert!(refusal(&cramped).contains("hidden_size is 1000"));
}

#[test]
fn an_earlier_plan_is_kept_while_it_fits() {
    let earlier = MemoryPlan { micro_batch_tokens: 3000, kv_tokens: 200_000, recompute: true };
    let resumed = |gib| Setup { earlier_plan: Some(earlier), ..qwen3("0.6b", false, gib, 1024) };
    assert_eq!(plan(&resumed(None), H100).unwrap().plan, earlier);
    assert!(plan(&resumed(Some(16.0)), H100).unwrap().plan.kv_tokens < earlier.kv_tokens);
}

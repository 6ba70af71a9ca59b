//! How the sampler chooses tokens and advances rows. engine.rs checks the distribution.

use super::super::ops::{DecodeRow, Sample, SampleBuffers, logits_stride};
use super::*;
use crate::backend::{BURST_STEPS, Sampled, Sampling};

/// In three chunks.
const VOCAB: usize = 9001;

/// Runs a whole burst on unchanging logits. Each row is its logits, its state and the tokens that it sampled before.
fn burst(
    rig: &Rig,
    rows: &[(&[f32], DecodeRow, usize)],
    sampling: Sampling<'_>,
) -> (Vec<Vec<Sampled>>, Vec<DecodeRow>) {
    // The padding must never count.
    let padded = |logits: &[f32]| [logits, &vec![f32::NAN; logits_stride(VOCAB) - VOCAB]].concat();
    let logits = rig.put(&rows.iter().flat_map(|row| padded(row.0)).collect::<Vec<_>>());
    let states = rig.put(&rows.iter().map(|row| row.1).collect::<Vec<_>>());
    let buffers = rig.gpu.carve(|carver| SampleBuffers::carve(carver, rows.len(), VOCAB)).unwrap();
    buffers.start_burst(&rig.gpu, rows.iter().map(|row| (77, row.2)), sampling, 1.0).unwrap();
    let sample = Sample::new(&rig.compiler, VOCAB);
    for _ in 0..BURST_STEPS {
        // In a decode step it is the embedding that waits for the step before.
        rig.gpu.synchronize().unwrap();
        sample.run(&rig.gpu, logits, states, buffers).unwrap();
    }
    (buffers.read_burst(&rig.gpu, rows.len()).unwrap(), rig.get(states))
}

fn row(own_tokens: u32, steps_left: u32) -> DecodeRow {
    DecodeRow { own_tokens, steps_left, ..DecodeRow::default() }
}

#[test]
#[ignore = "needs a GPU"]
fn a_burst_may_start_and_end_anywhere_in_a_page() {
    let (logits, checks) = (&noise(1, VOCAB, 2.0)[..], Checks::default());
    let total: f64 = logits.iter().map(|&logit| f64::from(logit / 0.8).exp()).sum();
    for rig in Rig::each() {
        // One sequence: a whole burst, its first five tokens, the rest from there on, and a row that is over.
        let rows = [(logits, row(0, 16), 0), (logits, row(13, 5), 0), (logits, row(18, 11), 5), (logits, row(9, 0), 3)];
        let (sampled, states) = burst(&rig, &rows, Sampling { temperature: 0.8, stop_ids: &[] });
        let whole = &sampled[0];
        let expected = [whole.clone(), whole[..5].to_vec(), whole[5..].to_vec(), Vec::new()];
        checks.equal(format!("tokens, {rig}"), &sampled, &expected);
        let counts: Vec<_> = states.iter().map(|state| (state.own_tokens, state.steps_left)).collect();
        checks.equal(format!("rows, {rig}"), &counts, &[(16, 0), (18, 0), (29, 0), (9, 0)]);
        let logprob = |sampled: &Sampled| logits[sampled.token as usize] / 0.8 - total.ln() as f32;
        let (actual, expected): (Vec<_>, Vec<_>) = whole.iter().map(|own| (own.logprob, logprob(own))).unzip();
        checks.rounded(format!("log-probs, {rig}"), &actual, &expected, F32_ROUNDING);

        let stop_ids = &[VOCAB as u32, whole[6].token];
        let len = 1 + whole.iter().position(|sampled| sampled.token == stop_ids[1]).unwrap();
        let (stopped, states) = burst(&rig, &rows[..1], Sampling { temperature: 0.8, stop_ids });
        checks.equal(format!("stopped, {rig}"), &stopped, &[whole[..len].to_vec()]);
        checks.equal(format!("stopped row, {rig}"), &[states[0].own_tokens, states[0].steps_left], &[len as u32, 0]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn greedy_sampling_takes_the_first_of_equal_logits() {
    let checks = Checks::default();
    for rig in Rig::each() {
        for largest in [[0, 1], [1030, 5], [4095, 4096], [8200, 4100], [9000, 9000]] {
            let mut logits = noise(1, VOCAB, 1.0);
            largest.into_iter().for_each(|token| logits[token] = 6.0);
            let (sampled, _) = burst(&rig, &[(&logits, row(0, 1), 0)], Sampling { temperature: 0.0, stop_ids: &[] });
            checks.equal(format!("{largest:?}, {rig}"), &[sampled[0][0].token as usize], &[largest[0].min(largest[1])]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_nan_logit_gives_a_nan_log_prob_and_a_real_token() {
    let sound = noise(1, VOCAB, 2.0);
    let with_nan_at = |tokens: std::ops::Range<usize>| {
        let mut logits = sound.clone();
        logits[tokens].fill(f32::NAN);
        logits
    };
    // One in each chunk, a whole chunk, and all.
    let broken = [0..1, 5000..5001, 9000..9001, 0..4096, 8192..VOCAB, 0..VOCAB].map(with_nan_at);
    let rows: Vec<_> = [&sound].into_iter().chain(&broken).map(|logits| (&logits[..], row(0, 4), 0)).collect();
    let checks = Checks::default();
    for rig in Rig::each() {
        for temperature in [0.0, 0.8] {
            let (sampled, _) = burst(&rig, &rows, Sampling { temperature, stop_ids: &[] });
            for (index, sampled) in sampled.iter().enumerate() {
                let is_right = |own: &Sampled| (own.token as usize) < VOCAB && own.logprob.is_nan() == (index > 0);
                let what = format!("row {index} at temperature {temperature}, {rig}: {sampled:?}");
                checks.require(what, sampled.len() == 4 && sampled.iter().all(is_right));
            }
        }
    }
}

//! How the sampler chooses tokens and advances rows.

use super::super::ops::{DecodeRow, Sample, SampleBuffers, logits_stride};
use super::*;
use crate::backend::{BURST_STEPS, Row, Sampled, Sampling, cpu};

/// In three chunks.
const VOCAB: usize = 9001;

/// Runs a whole burst on unchanging logits. Each row is its logits, its state and the tokens that it sampled before.
fn burst(
    rig: &Rig,
    rows: &[(&[f32], DecodeRow, usize)],
    sampling: Sampling,
    stop_ids: &[u32],
) -> (Vec<Vec<Sampled>>, Vec<DecodeRow>) {
    // The padding must never count.
    let padded = |logits: &[f32]| [logits, &vec![f32::NAN; logits_stride(VOCAB) - VOCAB]].concat();
    let logits = rig.put(&rows.iter().flat_map(|row| padded(row.0)).collect::<Vec<_>>());
    let states = rig.put(&rows.iter().map(|row| row.1).collect::<Vec<_>>());
    let buffers = rig.gpu.carve(|carver| SampleBuffers::carve(carver, rows.len(), VOCAB)).unwrap();
    let started: Vec<_> = rows.iter().map(|row| Row::starting(sampling, 77, row.2)).collect();
    buffers.start_burst(&rig.gpu, &started, stop_ids, 1.0).unwrap();
    let sample = Sample::new(&rig.compiler, VOCAB);
    for _ in 0..BURST_STEPS {
        // In a decode step it is the embedding that waits for the step before.
        rig.gpu.synchronize().unwrap();
        sample.truncate(&rig.gpu, logits, states, buffers).unwrap();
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
        let (sampled, states) = burst(&rig, &rows, Sampling::at(0.8), &[]);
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
        let (stopped, states) = burst(&rig, &rows[..1], Sampling::at(0.8), stop_ids);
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
            let (sampled, _) = burst(&rig, &[(&logits, row(0, 1), 0)], Sampling::GREEDY, &[]);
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
        for sampling in
            [Sampling::GREEDY, Sampling::at(0.8), Sampling { temperature: 0.8, top_k: Some(20), top_p: Some(0.9) }]
        {
            let (sampled, _) = burst(&rig, &rows, sampling, &[]);
            for (index, sampled) in sampled.iter().enumerate() {
                let is_right = |own: &Sampled| (own.token as usize) < VOCAB && own.logprob.is_nan() == (index > 0);
                let what = format!("row {index} with {sampling:?}, {rig}: {sampled:?}");
                checks.require(what, sampled.len() == 4 && sampled.iter().all(is_right));
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn tokens_follow_the_softmax() {
    const ROWS: usize = 512;
    // In all three chunks of the vocabulary. The padding after the last token must never be chosen.
    let likely = [(0, 0.1f32), (1030, 0.15), (4095, 0.05), (4096, 0.4), (9000, 0.3)];
    let mut logits = [vec![-60.0; VOCAB], vec![9.0; logits_stride(VOCAB) - VOCAB]].concat();
    likely.iter().for_each(|&(token, share)| logits[token] = 2.0 * share.ln());
    for rig in Rig::each() {
        let (sample, logits) = (Sample::new(&rig.compiler, VOCAB), rig.put(&logits.repeat(ROWS)));
        let buffers = rig.gpu.carve(|carver| SampleBuffers::carve(carver, ROWS, VOCAB)).unwrap();
        let draw = |temperature| {
            let rows = rig.put(&[DecodeRow { steps_left: 16, ..DecodeRow::default() }; ROWS]);
            let start = |row| Row::starting(Sampling::at(temperature), random::draw(1, row), 0);
            buffers.start_burst(&rig.gpu, &(0..ROWS as u64).map(start).collect::<Vec<_>>(), &[], 1.0).unwrap();
            for _ in 0..16 {
                rig.gpu.synchronize().unwrap();
                sample.run(&rig.gpu, logits, rows, buffers).unwrap();
            }
            buffers.read_burst(&rig.gpu, ROWS).unwrap().concat()
        };
        assert!(draw(0.0).iter().all(|sampled| sampled.token == 4096));
        let drawn = draw(2.0);
        for (token, share) in likely {
            let hits: Vec<_> = drawn.iter().filter(|sampled| sampled.token as usize == token).collect();
            let expected = share * drawn.len() as f32;
            assert!(
                (hits.len() as f32 - expected).abs() < 4.5 * expected.sqrt(),
                "token {token}: {} for {expected}",
                hits.len()
            );
            assert!(hits.iter().all(|sampled| (sampled.logprob - share.ln()).abs() < 1e-4));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_row_keeps_its_own_top_k_and_top_p() {
    let mut cases = Vec::new();
    for (seed, deviation) in [(1, 0.5), (2, 2.0), (3, 4.0)] {
        // Rounding makes many ties.
        let tied = noise(seed, VOCAB, deviation).into_iter().map(f32::round).collect();
        for logits in [noise(seed, VOCAB, deviation), tied] {
            for top_k in [None, Some(1), Some(20), Some(300)] {
                let each_top_p = [None, Some(1e-6), Some(0.5), Some(0.9)];
                cases.extend(each_top_p.map(|top_p| (logits.clone(), Sampling { temperature: 0.7, top_k, top_p })));
            }
        }
    }
    let checks = Checks::default();
    for rig in Rig::each() {
        let padded = cases.iter().map(|(logits, _)| [logits, &vec![99.0; logits_stride(VOCAB) - VOCAB][..]].concat());
        let logits = rig.put(&padded.flatten().collect::<Vec<_>>());
        let buffers = rig.gpu.carve(|carver| SampleBuffers::carve(carver, cases.len(), VOCAB)).unwrap();
        let rows: Vec<_> = cases.iter().map(|&(_, sampling)| Row::starting(sampling, 0, 0)).collect();
        buffers.start_burst(&rig.gpu, &rows, &[], 1.0).unwrap();
        let states = rig.put(&vec![row(0, 1); cases.len()]);
        Sample::new(&rig.compiler, VOCAB).truncate(&rig.gpu, logits, states, buffers).unwrap();
        for (actual, (logits, sampling)) in rig.get(logits).chunks(logits_stride(VOCAB)).zip(&cases) {
            let expected = if sampling.is_truncated() { cpu::truncated(logits, *sampling) } else { logits.clone() };
            let kept = |logits: &[f32]| -> Vec<bool> { logits[..VOCAB].iter().map(|&logit| logit > -1e29).collect() };
            checks.equal(format!("{sampling:?}, {rig}"), &kept(actual), &kept(&expected));
        }
    }
}
